//! Finds what each file of a crate uses of the others. Test code is left out.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::{fmt, fs};

use syn::punctuated::Punctuated;
use syn::visit::{self, Visit};
use syn::{Attribute, Expr, Item, Token, UseTree, Visibility};

/// A path from the crate's root.
type Segments = Vec<String>;

/// A use of `item` by the file of the module `from`. Re-exports have been followed to the file `to`.
pub(crate) struct Import {
    pub(crate) from: Segments,
    pub(crate) to: Segments,
    pub(crate) item: String,
}

#[derive(Default)]
pub(crate) struct Crate {
    pub(crate) imports: Vec<Import>,
    files: BTreeMap<Segments, File>,
}

#[derive(Default)]
struct File {
    /// The paths that `use` gives names to.
    names: BTreeMap<String, Segments>,
    /// Every path that it mentions other than to re-export it, as written.
    mentions: BTreeSet<Segments>,
    children: Vec<String>,
    /// How many inline modules the reader is inside. They count as part of the file.
    depth: usize,
}

impl Crate {
    pub(crate) fn read(root: &Path) -> Self {
        let mut source = Self::default();
        source.read_module(Segments::new(), root, root.parent().unwrap());
        let mentions = source
            .files
            .iter()
            .flat_map(|(from, file)| file.mentions.iter().map(move |path| (from, path)));
        let imports = mentions.filter_map(|(from, path)| {
            let (to, item) = source.resolve(from.clone(), path)?;
            (to != *from).then(|| Import { from: from.clone(), to, item })
        });
        source.imports = imports.collect();
        source
    }

    pub(crate) fn folders(&self) -> impl Iterator<Item = &Segments> {
        let nested = self.files.iter().filter(|(path, _)| !path.is_empty());
        nested.filter(|(_, file)| !file.children.is_empty()).map(|(path, _)| path)
    }

    fn read_module(&mut self, module: Segments, path: &Path, folder: &Path) {
        let mut file = File::default();
        file.visit_file(&syn::parse_file(&fs::read_to_string(path).unwrap()).unwrap());
        for child in &file.children {
            let (alone, folder) = (folder.join(format!("{child}.rs")), folder.join(child));
            let path = if alone.exists() { alone } else { folder.join("mod.rs") };
            self.read_module([&module[..], std::slice::from_ref(child)].concat(), &path, &folder);
        }
        self.files.insert(module, file);
    }

    /// The module that defines what `path` names in `module`, and its name there, if it is this crate's.
    fn resolve(&self, mut module: Segments, path: &[String]) -> Option<(Segments, String)> {
        for (place, segment) in path.iter().enumerate() {
            let file = &self.files[&module];
            match segment.as_str() {
                "crate" => module.clear(),
                "super" => _ = module.pop(),
                "self" => {}
                _ if file.children.contains(segment) => module.push(segment.clone()),
                _ => {
                    return match file.names.get(segment) {
                        Some(target) => {
                            self.resolve(module, &[target, &path[place + 1..]].concat())
                        }
                        None => (place > 0).then(|| (module, segment.clone())),
                    };
                }
            }
        }
        // A lone name that is also a module's is a variable.
        let item = path.last()?.clone();
        (path.len() > 1).then_some((module, item))
    }
}

impl File {
    fn outside_inline_modules(&self, path: Segments) -> Segments {
        let within = path.iter().take(self.depth).take_while(|segment| *segment == "super").count();
        path[within..].to_vec()
    }

    fn add_use(&mut self, mut path: Segments, tree: &UseTree, visibility: &Visibility) {
        let (last, name) = match tree {
            UseTree::Path(step) => {
                path.push(step.ident.to_string());
                return self.add_use(path, &step.tree, visibility);
            }
            UseTree::Group(group) => {
                return group
                    .items
                    .iter()
                    .for_each(|tree| self.add_use(path.clone(), tree, visibility));
            }
            UseTree::Name(leaf) => (leaf.ident.to_string(), leaf.ident.to_string()),
            UseTree::Rename(leaf) => (leaf.ident.to_string(), leaf.rename.to_string()),
            UseTree::Glob(_) => ("*".to_owned(), "*".to_owned()),
        };
        path.extend((last != "self").then_some(last));
        let path = self.outside_inline_modules(path);
        if matches!(visibility, Visibility::Inherited) {
            self.mentions.insert(path.clone());
        }
        let name = if name == "self" { path[path.len() - 1].clone() } else { name };
        // In `use pin::pin` the first name is not the one that is being defined.
        if name != "*" && path.first() != Some(&name) {
            self.names.insert(name, path);
        }
    }
}

impl Visit<'_> for File {
    fn visit_item(&mut self, item: &Item) {
        match item {
            Item::Mod(module) if is_for_tests(&module.attrs) => {}
            Item::Mod(module) if module.content.is_none() => {
                self.children.push(module.ident.to_string())
            }
            Item::Mod(module) => {
                self.depth += 1;
                visit::visit_item_mod(self, module);
                self.depth -= 1;
            }
            Item::Use(import) if is_for_tests(&import.attrs) => {}
            Item::Use(import) => self.add_use(Segments::new(), &import.tree, &import.vis),
            _ => visit::visit_item(self, item),
        }
    }

    fn visit_path(&mut self, path: &syn::Path) {
        let segments = path.segments.iter().map(|segment| segment.ident.to_string());
        self.mentions.insert(self.outside_inline_modules(segments.collect()));
        visit::visit_path(self, path);
    }

    fn visit_macro(&mut self, call: &syn::Macro) {
        let arguments = call.parse_body_with(Punctuated::<Expr, Token![,]>::parse_terminated);
        arguments.iter().flatten().for_each(|argument| self.visit_expr(argument));
    }

    // `pub(super)` and `pub(crate)` are no imports.
    fn visit_visibility(&mut self, _: &Visibility) {}
}

fn is_for_tests(attributes: &[Attribute]) -> bool {
    let lists = attributes.iter().filter_map(|attribute| attribute.meta.require_list().ok());
    lists
        .filter(|list| list.path.is_ident("cfg"))
        .any(|list| list.tokens.to_string().contains("test"))
}

impl fmt::Display for Import {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name =
            |path: &Segments| if path.is_empty() { "the root".to_owned() } else { path.join("/") };
        write!(f, "{} uses `{}` of {}", name(&self.from), self.item, name(&self.to))
    }
}
