//! Writes rustdoc's types, bounds and generics as Rust, with every path in full.

use rustdoc_types::{
    AssocItemConstraintKind, Crate, GenericArg, GenericArgs, GenericBound, GenericParamDef,
    GenericParamDefKind, Generics, Path, PreciseCapturingArg, Term, TraitBoundModifier, Type,
    WherePredicate,
};

use super::index::Index;
use crate::Result;

#[derive(Clone, Copy)]
pub(super) struct Syntax<'a> {
    pub(super) index: &'a Index<'a>,
    pub(super) krate: &'a Crate,
    /// What to write for `Self`.
    pub(super) this: &'a str,
    /// What to write for an elided lifetime.
    pub(super) elided: &'a str,
}

/// Generic parameters, with all their bounds moved to the `where` clause.
#[derive(Clone, Default)]
pub(super) struct Parameters {
    pub(super) lifetimes: Vec<String>,
    /// Types and constants: `T`, or `const N: usize`.
    pub(super) others: Vec<String>,
    pub(super) predicates: Vec<String>,
}

impl Parameters {
    pub(super) fn and(&self, more: &Self) -> Self {
        Self {
            lifetimes: [&self.lifetimes[..], &more.lifetimes].concat(),
            others: [&self.others[..], &more.others].concat(),
            predicates: [&self.predicates[..], &more.predicates].concat(),
        }
    }

    /// `<'a, T, const N: usize>`
    pub(super) fn declaration(&self) -> String {
        enclose("<", &[&self.lifetimes[..], &self.others].concat(), ">")
    }

    /// `<'a, T, N>`
    pub(super) fn arguments(&self) -> String {
        enclose("<", &[self.lifetimes.clone(), self.names()].concat(), ">")
    }

    /// `::<T, N>`
    pub(super) fn turbofish(&self) -> String {
        enclose("::<", &self.names(), ">")
    }

    pub(super) fn clause(&self) -> String {
        enclose(" where ", &self.predicates, "")
    }

    fn names(&self) -> Vec<String> {
        let name = |it: &str| it.trim_start_matches("const ").split(':').take(1).collect();
        self.others.iter().map(|declared| name(declared)).collect()
    }
}

impl<'a> Syntax<'a> {
    pub(super) fn new(index: &'a Index<'a>, krate: &'a Crate) -> Self {
        Self { index, krate, this: "Self", elided: "'_" }
    }

    pub(super) fn ty(self, ty: &Type) -> Result<String> {
        Ok(match ty {
            Type::ResolvedPath(path) => self.path(path)?,
            Type::Generic(name) if name == "Self" => self.this.to_owned(),
            Type::Primitive(name) if name == "never" => "!".to_owned(),
            Type::Generic(name) | Type::Primitive(name) => name.clone(),
            Type::Tuple(types) if types.len() == 1 => format!("({},)", self.ty(&types[0])?),
            Type::Tuple(types) => format!("({})", self.types(types)?),
            Type::Slice(element) => format!("[{}]", self.ty(element)?),
            Type::Array { type_, len } => format!("[{}; {len}]", self.ty(type_)?),
            Type::ImplTrait(bounds) => format!("impl {}", self.bounds(bounds)?),
            Type::DynTrait(object) => {
                let traits = object.traits.iter();
                let traits =
                    traits.map(|it| Ok(binder(&it.generic_params) + &self.path(&it.trait_)?));
                let lifetime =
                    object.lifetime.iter().map(|name| Ok(self.lifetime(name).to_owned()));
                format!("dyn {}", join(traits.chain(lifetime), " + ")?)
            }
            Type::BorrowedRef { lifetime, is_mutable, type_ } => {
                let lifetime = match self.lifetime(lifetime.as_deref().unwrap_or("'_")) {
                    "'_" => String::new(),
                    name => format!("{name} "),
                };
                let access = if *is_mutable { "mut " } else { "" };
                format!("&{lifetime}{access}{}", self.pointee(type_)?)
            }
            Type::RawPointer { is_mutable, type_ } => {
                format!("*{} {}", if *is_mutable { "mut" } else { "const" }, self.pointee(type_)?)
            }
            Type::FunctionPointer(function) => {
                let inputs = Vec::from_iter(function.sig.inputs.iter().map(|it| it.1.clone()));
                let signature = self.parenthesized(&inputs, function.sig.output.as_ref())?;
                format!("{}fn{signature}", binder(&function.generic_params))
            }
            Type::QualifiedPath { name, args, self_type, trait_ } => {
                let (owner, arguments) = (self.ty(self_type)?, self.arguments(args.as_deref())?);
                match trait_.as_ref().filter(|path| !path.path.is_empty()) {
                    Some(path) => format!("<{owner} as {}>::{name}{arguments}", self.path(path)?),
                    None => format!("{owner}::{name}{arguments}"),
                }
            }
            Type::Infer | Type::Pat { .. } => return Err(format!("cannot write {ty:?}").into()),
        })
    }

    /// A type that follows `&` or `*`.
    pub(super) fn pointee(self, ty: &Type) -> Result<String> {
        let is_sum = matches!(ty, Type::DynTrait(_) | Type::ImplTrait(_));
        Ok(if is_sum { format!("({})", self.ty(ty)?) } else { self.ty(ty)? })
    }

    pub(super) fn path(self, path: &Path) -> Result<String> {
        Ok(self.index.name(self.krate, path.id)? + &self.arguments(path.args.as_deref())?)
    }

    /// ` -> T`, or nothing.
    pub(super) fn output(self, output: Option<&Type>) -> Result<String> {
        output.map_or(Ok(String::new()), |ty| Ok(format!(" -> {}", self.ty(ty)?)))
    }

    pub(super) fn bounds(self, bounds: &[GenericBound]) -> Result<String> {
        let bound = |bound: &GenericBound| match bound {
            GenericBound::TraitBound { trait_, generic_params, modifier } => {
                let maybe = if *modifier == TraitBoundModifier::Maybe { "?" } else { "" };
                Ok(format!("{}{maybe}{}", binder(generic_params), self.path(trait_)?))
            }
            GenericBound::Outlives(name) => Ok(self.lifetime(name).to_owned()),
            GenericBound::Use(captured) => {
                let names = captured.iter().map(|it| match it {
                    PreciseCapturingArg::Lifetime(name) => self.lifetime(name),
                    PreciseCapturingArg::Param(name) => name,
                });
                Ok(format!("use<{}>", Vec::from_iter(names).join(", ")))
            }
        };
        join(bounds.iter().map(bound), " + ")
    }

    pub(super) fn parameters(self, generics: &Generics) -> Result<Parameters> {
        let (mut all, mut bounded) = (Parameters::default(), Vec::new());
        for GenericParamDef { name, kind } in &generics.params {
            match kind {
                GenericParamDefKind::Lifetime { outlives } => {
                    all.lifetimes.push(name.clone());
                    bounded.push((name.clone(), outlives.join(" + ")));
                }
                // It stands for an `impl Trait`, which the argument's type has too.
                GenericParamDefKind::Type { is_synthetic: true, .. } => {}
                GenericParamDefKind::Type { bounds, .. } => {
                    all.others.push(name.clone());
                    bounded.push((name.clone(), self.bounds(bounds)?));
                }
                GenericParamDefKind::Const { type_, .. } => {
                    all.others.push(format!("const {name}: {}", self.ty(type_)?));
                }
            }
        }
        for predicate in &generics.where_predicates {
            bounded.push(match predicate {
                WherePredicate::BoundPredicate { type_, bounds, generic_params } => {
                    (binder(generic_params) + &self.ty(type_)?, self.bounds(bounds)?)
                }
                WherePredicate::LifetimePredicate { lifetime, outlives } => {
                    (lifetime.clone(), outlives.join(" + "))
                }
                WherePredicate::EqPredicate { .. } => return Err("cannot write an equality".into()),
            });
        }
        bounded.retain(|(_, bounds)| !bounds.is_empty());
        all.predicates = bounded.iter().map(|(it, bounds)| format!("{it}: {bounds}")).collect();
        Ok(all)
    }

    fn arguments(self, arguments: Option<&GenericArgs>) -> Result<String> {
        let (args, constraints) = match arguments {
            None => return Ok(String::new()),
            Some(GenericArgs::ReturnTypeNotation) => return Ok("(..)".to_owned()),
            Some(GenericArgs::Parenthesized { inputs, output }) => {
                return self.parenthesized(inputs, output.as_ref());
            }
            Some(GenericArgs::AngleBracketed { args, constraints }) => (args, constraints),
        };
        let args = args.iter().map(|argument| match argument {
            GenericArg::Lifetime(name) => Ok(self.lifetime(name).to_owned()),
            GenericArg::Type(ty) => self.ty(ty),
            GenericArg::Const(constant) => Ok(constant.expr.clone()),
            GenericArg::Infer => Ok("_".to_owned()),
        });
        let constraints = constraints.iter().map(|constraint| {
            let binding = match &constraint.binding {
                AssocItemConstraintKind::Equality(Term::Type(ty)) => format!(" = {}", self.ty(ty)?),
                AssocItemConstraintKind::Equality(Term::Constant(it)) => format!(" = {}", it.expr),
                AssocItemConstraintKind::Constraint(all) => format!(": {}", self.bounds(all)?),
            };
            Ok(constraint.name.clone() + &binding)
        });
        Ok(enclose("<", &args.chain(constraints).collect::<Result<Vec<_>>>()?, ">"))
    }

    /// `(A, B) -> C`, whose elided lifetimes are its own.
    fn parenthesized(self, inputs: &[Type], output: Option<&Type>) -> Result<String> {
        let inner = Self { elided: "'_", ..self };
        Ok(format!("({}){}", inner.types(inputs)?, inner.output(output)?))
    }

    fn types(self, types: &[Type]) -> Result<String> {
        join(types.iter().map(|ty| self.ty(ty)), ", ")
    }

    fn lifetime<'n>(&'n self, name: &'n str) -> &'n str {
        if name == "'_" { self.elided } else { name }
    }
}

pub(super) fn join(parts: impl Iterator<Item = Result<String>>, between: &str) -> Result<String> {
    Ok(parts.collect::<Result<Vec<_>>>()?.join(between))
}

/// A list, which has no brackets if it is empty.
pub(super) fn enclose(open: &str, parts: &[String], close: &str) -> String {
    if parts.is_empty() { String::new() } else { format!("{open}{}{close}", parts.join(", ")) }
}

fn binder(lifetimes: &[GenericParamDef]) -> String {
    enclose("for<", &Vec::from_iter(lifetimes.iter().map(|it| it.name.clone())), "> ")
}
