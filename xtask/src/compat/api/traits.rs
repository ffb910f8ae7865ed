//! Code that calls and implements a trait, and that relies on an `impl` block.

use rustdoc_types::{Id, Impl, ItemEnum, Trait, Type};

use super::items::{self, name};
use super::syntax::{Parameters, Syntax};
use crate::Result;

/// Unstable, or of no use as a bound.
const NOT_PROMISED: [&str; 5] =
    ["Drop", "Freeze", "StructuralPartialEq", "TrivialClone", "UnsafeUnpin"];

/// The uses of the trait `id`, which is found at `path`.
pub(super) fn uses(syntax: Syntax, path: &str, id: Id, definition: &Trait) -> Result<Vec<String>> {
    let syntax = Syntax { this: "This", ..syntax };
    let own = syntax.parameters(&definition.generics)?;
    let (bound, home) =
        (format!("{path}{}", own.arguments()), syntax.index.name(syntax.krate, id)?);
    let mut given = own.clone();
    given.others.push("This".to_owned());
    given.predicates.push(format!("This: {bound}"));
    if home != path {
        return Ok(vec![holds(&given, "This", &(home + &own.arguments()))]);
    }

    let (mut uses, mut has_types) = (Vec::new(), false);
    let supertraits = definition.bounds.chunks(1).filter_map(|one| syntax.bounds(one).ok());
    uses.extend(supertraits.map(|supertrait| holds(&given, "This", &supertrait)));
    for item in definition.items.iter().map(|id| &syntax.krate.index[id]) {
        let member = format!("<This as {bound}>::{}", name(item));
        uses.extend(items::value(syntax, &given, &member, item)?);
        if let ItemEnum::AssocType { bounds, .. } = &item.inner {
            uses.push(holds(&given, &member, &syntax.bounds(bounds)?));
            has_types = true;
        }
    }
    if definition.is_dyn_compatible && !has_types {
        uses.push(format!("fn object{}(_: &dyn {bound}){} {{}}", own.declaration(), own.clause()));
    }
    if is_open(syntax, definition) {
        // The first fails if a method without a default is added, the second if any is changed.
        uses.push(implement(syntax, &bound, definition, Members::Required)?);
        uses.push(implement(syntax, &bound, definition, Members::All)?);
        uses.dedup();
    }
    Ok(uses)
}

/// The uses of an `impl` block: its members, or the fact that the type has the trait.
pub(super) fn uses_of_impl(syntax: Syntax, block: &Impl) -> Result<Vec<String>> {
    let is_promised = block.trait_.as_ref().is_none_or(|it| !NOT_PROMISED.contains(&&*it.path));
    // rustdoc repeats each blanket implementation for every type that it covers.
    if !is_promised || block.is_negative || block.blanket_impl.is_some() {
        return Ok(Vec::new());
    }
    let header = Syntax { elided: "'any", ..syntax };
    let this = header.ty(&block.for_)?;
    let (syntax, header) = (Syntax { this: &this, ..syntax }, Syntax { this: &this, ..header });
    let bound = block.trait_.as_ref().map(|path| header.path(path)).transpose()?;
    let mut given = syntax.parameters(&block.generics)?;
    if bound.iter().chain([&this]).any(|text| text.contains(header.elided)) {
        given.lifetimes.push(header.elided.to_owned());
    }
    let members = block.items.iter().filter_map(|id| syntax.krate.index.get(id));
    let Some(bound) = bound else {
        let uses =
            members.map(|it| items::value(syntax, &given, &format!("<{this}>::{}", name(it)), it));
        return uses.filter_map(Result::transpose).collect();
    };

    if block.is_synthetic {
        given.predicates.extend(predicates_of(syntax, &block.for_)?);
    }
    let mut uses = vec![holds(&given, &this, &bound)];
    for member in members {
        if let ItemEnum::AssocType { type_: Some(ty), .. } = &member.inner {
            let (declaration, clause, ty) = (given.declaration(), given.clause(), syntax.ty(ty)?);
            let member = format!("<{this} as {bound}>::{}", name(member));
            uses.push(format!(
                "fn same{declaration}(it: *mut {member}) -> *mut {ty}{clause} {{ it }}"
            ));
        }
    }
    Ok(uses)
}

/// The bounds in a type's definition, which rustdoc leaves out of its auto traits.
fn predicates_of(syntax: Syntax, ty: &Type) -> Result<Vec<String>> {
    let Type::ResolvedPath(path) = ty else { return Ok(Vec::new()) };
    let generics = match syntax.krate.index.get(&path.id).map(|item| &item.inner) {
        Some(ItemEnum::Struct(definition)) => &definition.generics,
        Some(ItemEnum::Enum(definition)) => &definition.generics,
        _ => return Ok(Vec::new()),
    };
    let mut predicates = syntax.parameters(generics)?.predicates;
    // rustdoc keeps this one, and it may not be said twice.
    predicates.retain(|predicate| !predicate.ends_with(": ?std::marker::Sized"));
    Ok(predicates)
}

/// Compiles only if `subject: bounds` follows from what is `given`.
fn holds(given: &Parameters, subject: &str, bounds: &str) -> String {
    let (declaration, mut needed) = (given.declaration(), given.clone());
    needed.predicates.push(format!("{subject}: {bounds}"));
    // Without generics, the compiler checks the clause where it stands.
    if declaration.is_empty() {
        return format!("fn needs(){} {{}}", needed.clause());
    }
    // The argument brings the bounds on lifetimes that its type implies.
    let header = format!("{declaration}(it: std::marker::PhantomData<{subject}>)");
    let (needs, has, turbofish) = (needed.clause(), given.clause(), given.turbofish());
    format!("fn needs{header}{needs} {{}} fn has{header}{has} {{ needs{turbofish}(it) }}")
}

/// Whether users implement it: it is not sealed, and no blanket implementation takes their place.
fn is_open(syntax: Syntax, definition: &Trait) -> bool {
    let mut blocks = definition.implementations.iter().filter_map(|id| syntax.krate.index.get(id));
    let has_blanket =
        blocks.any(|it| matches!(&it.inner, ItemEnum::Impl(Impl { for_: Type::Generic(_), .. })));
    !has_blanket && syntax.bounds(&definition.bounds).is_ok()
}

#[derive(Clone, Copy, PartialEq)]
enum Members {
    Required,
    All,
}

/// Implements it for a type that has the released supertraits and no other, with each associated
/// type as a parameter that has the released bounds and no other.
fn implement(syntax: Syntax, bound: &str, definition: &Trait, members: Members) -> Result<String> {
    let syntax = Syntax { this: "Self", ..syntax };
    let mut given = syntax.parameters(&definition.generics)?;
    let (mut inside, mut body) = (vec!["This".to_owned()], String::new());
    for item in definition.items.iter().map(|id| &syntax.krate.index[id]) {
        let (name, all) = (name(item), members == Members::All);
        match &item.inner {
            ItemEnum::Function(function) if all || !function.has_body => {
                let signature = items::method(syntax, name, function)?;
                let is_future = signature.contains("-> impl std::future::Future");
                let never = if is_future { "async { loop {} }" } else { "loop {}" };
                body += &format!("\n    {signature} {{ {never} }}");
            }
            ItemEnum::AssocConst { type_, value } if all || value.is_none() => {
                body += &format!("\n    const {name}: {} = panic!();", syntax.ty(type_)?);
            }
            ItemEnum::AssocType { bounds, .. } => {
                inside.push(name.to_owned());
                given.predicates.push(format!("{name}: {}", syntax.bounds(bounds)?));
                body += &format!("\n    type {name} = {name};");
            }
            _ => {}
        }
    }
    given.others.extend(inside.clone());
    given.predicates.push(format!("Self: {}", syntax.bounds(&definition.bounds)?));
    let (declaration, clause, inside) = (given.declaration(), given.clause(), inside.join(", "));
    let safety = if definition.is_unsafe { "unsafe " } else { "" };
    Ok(format!(
        "struct Outside<T>(T); {safety}impl{declaration} {bound} for Outside<({inside},)>{clause} {{{body}\n}}"
    ))
}
