//! Code that uses a function, a constant or a type in each way that a released program could.
//!
//! It uses them and does not compare them, so a change that breaks no caller still compiles.

use rustdoc_types::{Attribute, Function, Id, Item, ItemEnum, StructKind, VariantKind};

use super::syntax::{Parameters, Syntax, join};
use super::traits;
use crate::Result;

/// The uses of `item`, which is found at `path`.
pub(super) fn uses(syntax: Syntax, path: &str, item: &Item) -> Result<Vec<String>> {
    let generics = match &item.inner {
        ItemEnum::Function(_) | ItemEnum::Constant { .. } | ItemEnum::Static(_) => {
            return Ok(Vec::from_iter(value(syntax, &Parameters::default(), path, item)?));
        }
        ItemEnum::Trait(definition) => return traits::uses(syntax, path, item.id, definition),
        ItemEnum::Struct(definition) => &definition.generics,
        ItemEnum::Enum(definition) => &definition.generics,
        ItemEnum::TypeAlias(alias) => &alias.generics,
        ItemEnum::Module(_) | ItemEnum::Macro(_) | ItemEnum::ProcMacro(_) => return Ok(Vec::new()),
        _ => return Err(format!("cannot write the uses of `{path}`").into()),
    };
    let (parameters, home) =
        (syntax.parameters(generics)?, syntax.index.name(syntax.krate, item.id)?);
    let this = format!("{path}{}", parameters.arguments());
    let (declaration, clause) = (parameters.declaration(), parameters.clause());
    let same =
        |other| vec![format!("fn same{declaration}(it: {this}) -> {other}{clause} {{ it }}")];
    let syntax = Syntax { this: &this, ..syntax };
    let shapes = match &item.inner {
        ItemEnum::TypeAlias(alias) => return Ok(same(syntax.ty(&alias.type_)?)),
        _ if home != path => return Ok(same(home + &parameters.arguments())),
        ItemEnum::Enum(definition) => {
            let variants = definition.variants.iter().map(|id| &syntax.krate.index[id]);
            variants.map(|it| Shape::of(syntax, format!("{path}::{}", name(it)), it)).collect()
        }
        _ => Shape::of(syntax, path.to_owned(), item).map(|shape| vec![shape]),
    }?;

    let mut arms = Vec::from_iter(shapes.iter().map(Shape::arm));
    if let ItemEnum::Enum(definition) = &item.inner
        && (definition.has_stripped_variants || is_non_exhaustive(item))
    {
        arms.push("_ => {}".to_owned());
    }
    let (arms, place) = (arms.join(" "), if arms.is_empty() { "*it" } else { "it" });
    let mut uses =
        vec![format!("fn read{declaration}(it: &{this}){clause} {{ match {place} {{ {arms} }} }}")];
    for shape in shapes.iter().filter(|shape| shape.is_complete) {
        let inputs = Vec::from_iter(shape.fields.iter().map(|(it, ty)| format!("_{it}: {ty}")));
        let (inputs, literal) = (inputs.join(", "), shape.literal());
        uses.push(format!("fn make{declaration}({inputs}) -> {this}{clause} {{ {literal} }}"));
    }
    Ok(uses)
}

/// The use of a function or a constant at `path`, free or associated, inside the generics `outer`.
pub(super) fn value(
    syntax: Syntax,
    outer: &Parameters,
    path: &str,
    item: &Item,
) -> Result<Option<String>> {
    let (qualifier, ty) = match &item.inner {
        ItemEnum::Function(function) => return call(syntax, outer, path, function).map(Some),
        ItemEnum::Constant { type_, .. } | ItemEnum::AssocConst { type_, .. } => ("const ", type_),
        ItemEnum::Static(definition) => ("", &definition.type_),
        _ => return Ok(None),
    };
    let (declaration, clause) = (outer.declaration(), outer.clause());
    let ty = Syntax { elided: "'static", ..syntax }.ty(ty)?;
    let (borrow, reference) = if qualifier.is_empty() { ("&", "&'static ") } else { ("", "") };
    Ok(Some(format!(
        "{qualifier}fn get{declaration}() -> {reference}{ty}{clause} {{ {borrow}{path} }}"
    )))
}

/// A function with the released signature, which hands its arguments to the live one.
fn call(syntax: Syntax, outer: &Parameters, path: &str, function: &Function) -> Result<String> {
    let own = syntax.parameters(&function.generics)?;
    let mut all = outer.and(&own);
    // The receiver becomes a plain argument, so the lifetime that the result takes from it needs a name.
    let named = Syntax { elided: "'this", ..syntax };
    let (mut inputs, mut arguments, mut of_result) = (Vec::new(), Vec::new(), syntax);
    for (position, (name, ty)) in function.sig.inputs.iter().enumerate() {
        let ty = if name == "self" { named } else { syntax }.ty(ty)?;
        if ty.contains(named.elided) {
            all.lifetimes.push(named.elided.to_owned());
            of_result = named;
        }
        inputs.push(format!("_{position}: {ty}"));
        arguments.push(format!("_{position}"));
    }
    let (inputs, arguments) = (inputs.join(", "), arguments.join(", "));
    let (declaration, clause, turbofish) = (all.declaration(), all.clause(), own.turbofish());
    let (qualifiers, output) =
        (qualifiers(function), of_result.output(function.sig.output.as_ref())?);
    let mut body = format!("{path}{turbofish}({arguments})");
    if function.header.is_async {
        // rustdoc does not say whether a future is `Send`. Ours are, unless a generic argument is not.
        if all.others.is_empty() && !inputs.contains("impl ") {
            body = format!("fn send<T: Send>(it: T) -> T {{ it }} send({body})");
        }
        body += ".await";
    }
    Ok(format!("{qualifiers}fn call{declaration}({inputs}){output}{clause} {{ {body} }}"))
}

/// The released signature of a trait's method, as an implementation would repeat it.
pub(super) fn method(syntax: Syntax, name: &str, function: &Function) -> Result<String> {
    let inputs = function.sig.inputs.iter().map(|(name, ty)| {
        Ok(format!("{}: {}", if name == "self" { name } else { "_" }, syntax.ty(ty)?))
    });
    let (inputs, output) = (join(inputs, ", ")?, syntax.output(function.sig.output.as_ref())?);
    let parameters = syntax.parameters(&function.generics)?;
    let (declaration, clause) = (parameters.declaration(), parameters.clause());
    Ok(format!("{}fn {name}{declaration}({inputs}){output}{clause}", qualifiers(function)))
}

pub(super) fn name(item: &Item) -> &str {
    item.name.as_deref().unwrap_or_default()
}

fn qualifiers(Function { header, .. }: &Function) -> String {
    let all =
        [(header.is_const, "const "), (header.is_async, "async "), (header.is_unsafe, "unsafe ")];
    all.into_iter().filter(|(is_on, _)| *is_on).map(|(_, word)| word).collect()
}

fn is_non_exhaustive(item: &Item) -> bool {
    item.attrs.contains(&Attribute::NonExhaustive)
}

/// A struct, or a variant of an enum.
struct Shape {
    path: String,
    style: Style,
    /// The name and the type of each public field.
    fields: Vec<(String, String)>,
    /// Whether a user sees all its fields, and so can build it.
    is_complete: bool,
}

enum Style {
    Unit,
    Tuple,
    Named,
}

impl Shape {
    fn of(syntax: Syntax, path: String, item: &Item) -> Result<Self> {
        let tuple = |ids: &[Option<Id>]| {
            (Style::Tuple, ids.iter().flatten().copied().collect(), ids.contains(&None))
        };
        let (style, ids, has_private) = match &item.inner {
            ItemEnum::Struct(definition) => match &definition.kind {
                StructKind::Unit => (Style::Unit, Vec::new(), false),
                StructKind::Tuple(ids) => tuple(ids),
                StructKind::Plain { fields, has_stripped_fields } => {
                    (Style::Named, fields.clone(), *has_stripped_fields)
                }
            },
            ItemEnum::Variant(variant) => match &variant.kind {
                VariantKind::Plain => (Style::Unit, Vec::new(), false),
                VariantKind::Tuple(ids) => tuple(ids),
                VariantKind::Struct { fields, has_stripped_fields } => {
                    (Style::Named, fields.clone(), *has_stripped_fields)
                }
            },
            _ => return Err(format!("`{path}` is neither a struct nor a variant").into()),
        };
        let field = |id: &Id| {
            let field = &syntax.krate.index[id];
            let ItemEnum::StructField(ty) = &field.inner else {
                return Err(format!("`{}` is not a field", name(field)).into());
            };
            Ok((name(field).to_owned(), syntax.ty(ty)?))
        };
        let fields = ids.iter().map(field).collect::<Result<_>>()?;
        Ok(Self { path, style, fields, is_complete: !has_private && !is_non_exhaustive(item) })
    }

    /// As an expression or a pattern, with the variable `_x` for the field `x`.
    fn literal(&self) -> String {
        let (path, names) = (&self.path, self.fields.iter().map(|(name, _)| name));
        match self.style {
            Style::Unit if self.is_complete => path.clone(),
            Style::Tuple if self.is_complete => {
                format!("{path}({})", Vec::from_iter(names.map(|it| format!("_{it}"))).join(", "))
            }
            _ => {
                let rest = (!self.is_complete).then(|| "..".to_owned());
                let fields = Vec::from_iter(names.map(|it| format!("{it}: _{it}")).chain(rest));
                format!("{path} {{ {} }}", fields.join(", "))
            }
        }
    }

    /// Matches it. A pointer, unlike a reference, is not coerced through `Deref` to another type.
    fn arm(&self) -> String {
        let types = self.fields.iter().map(|(name, ty)| format!(" let _: *const {ty} = _{name};"));
        format!("{} => {{{} }}", self.literal(), String::from_iter(types))
    }
}
