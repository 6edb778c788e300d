//! Follows `mod` declarations from a crate's root file.

use std::io;
use std::path::Path;

use syn::{Expr, ExprLit, Item, ItemMod, Lit, Visibility};

use crate::module::{Binding, BindingKind, Crate, Module, ModuleId};
use crate::scan::{is_for_tests, scan};

type Read<'a> = &'a dyn Fn(&Path) -> io::Result<String>;

/// Parses the crate whose root file is `root`. `read` returns the text of a file.
pub fn load(root: &Path, read: Read) -> io::Result<Crate> {
    let mut loader = Loader {
        read,
        loaded: Crate::default(),
    };
    let module = Module {
        file: root.to_owned(),
        ..Module::default()
    };
    loader.add_file(module, directory_of(root))?;
    Ok(loader.loaded)
}

struct Loader<'a> {
    read: Read<'a>,
    loaded: Crate,
}

impl Loader<'_> {
    /// `directory` is where the files of the module's children are.
    fn add_file(&mut self, module: Module, directory: &Path) -> io::Result<ModuleId> {
        let file = module.file.clone();
        let failed = |cause| io::Error::other(format!("{}: {cause}", file.display()));
        let text = (self.read)(&file).map_err(|error| failed(error.to_string()))?;
        let mut parsed = syn::parse_file(&text).map_err(|error| failed(error.to_string()))?;
        if is_for_tests(&parsed.attrs) {
            parsed.items.clear();
        }
        self.add(module, &parsed.items, directory, directory_of(&file))
    }

    /// `path_base` is what a child's `#[path]` is relative to.
    fn add(
        &mut self,
        mut module: Module,
        items: &[Item],
        directory: &Path,
        path_base: &Path,
    ) -> io::Result<ModuleId> {
        let id = self.loaded.modules.len();
        scan(items, &mut module);
        self.loaded.modules.push(module);
        for item in items {
            if let Item::Mod(declaration) = item
                && !is_for_tests(&declaration.attrs)
            {
                let child = self.add_child(id, declaration, directory, path_base)?;
                self.loaded.modules[id].bindings.push(Binding {
                    kind: BindingKind::Module(declaration.ident.to_string(), child),
                    is_public: !matches!(declaration.vis, Visibility::Inherited),
                });
            }
        }
        Ok(id)
    }

    fn add_child(
        &mut self,
        parent: ModuleId,
        declaration: &ItemMod,
        directory: &Path,
        path_base: &Path,
    ) -> io::Result<ModuleId> {
        let name = declaration.ident.to_string();
        let directory = directory.join(&name);
        let in_file = |file| Module {
            name,
            parent: Some(parent),
            file,
            ..Module::default()
        };
        if let Some((_, items)) = &declaration.content {
            let module = in_file(self.loaded.modules[parent].file.clone());
            return self.add(module, items, &directory, &directory);
        }
        if let Some(path) = path_attribute(declaration) {
            let file = path_base.join(path);
            return self.add_file(in_file(file.clone()), directory_of(&file));
        }
        let mut file = directory.with_extension("rs");
        if (self.read)(&file).is_err() {
            file = directory.join("mod.rs");
        }
        self.add_file(in_file(file), &directory)
    }
}

fn directory_of(file: &Path) -> &Path {
    file.parent().unwrap_or(file)
}

fn path_attribute(declaration: &ItemMod) -> Option<String> {
    let mut attributes = declaration.attrs.iter();
    let attribute = attributes.find(|attribute| attribute.path().is_ident("path"))?;
    match &attribute.meta.require_name_value().ok()?.value {
        Expr::Lit(ExprLit {
            lit: Lit::Str(path),
            ..
        }) => Some(path.value()),
        _ => None,
    }
}
