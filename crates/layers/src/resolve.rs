//! Finds what a path names, through imports, re-exports and globs.

use crate::module::{BindingKind, Crate, ModuleId, ROOT};

#[derive(Clone, Copy, PartialEq)]
pub enum Target {
    Module(ModuleId),
    /// An item that this module defines, or something inside that item.
    ItemIn(ModuleId),
}

/// What `path` names when it is written in the module `from`.
///
/// A path into another crate has no target. A path has several if, for example, a module and a
/// function share a name.
pub fn resolve(source: &Crate, from: ModuleId, path: &[String]) -> Vec<Target> {
    let mut resolver = Resolver {
        source,
        pending: Vec::new(),
    };
    resolver.path(from, path)
}

struct Resolver<'a> {
    source: &'a Crate,
    /// The lookups that are under way. Globs can lead back to one of them.
    pending: Vec<(ModuleId, String)>,
}

impl Resolver<'_> {
    fn path(&mut self, from: ModuleId, path: &[String]) -> Vec<Target> {
        let mut targets = Vec::new();
        let mut scope = from;
        for (index, name) in path.iter().enumerate() {
            let module = &self.source.modules[scope];
            targets = match name.as_str() {
                "crate" => vec![Target::Module(ROOT)],
                "self" => vec![Target::Module(scope)],
                "super" => module.parent.map(Target::Module).into_iter().collect(),
                _ => self.name(from, scope, name),
            };
            if targets.is_empty() && index > 0 && module.has_generated_items {
                return vec![Target::ItemIn(scope)];
            }
            match first_module(&targets) {
                Some(next) => scope = next,
                // Only a type can have more segments after it. `log::info` is not in a `fn log`.
                None if index + 1 < path.len() && name.starts_with(char::is_lowercase) => {
                    return Vec::new();
                }
                None => break,
            }
        }
        targets
    }

    /// What `name` means in `scope`, as far as the module `from` may see it.
    fn name(&mut self, from: ModuleId, scope: ModuleId, name: &str) -> Vec<Target> {
        let lookup = (scope, name.to_owned());
        let is_repeated = self.pending.contains(&lookup);
        self.pending.push(lookup);

        let sees_private = self.source.ancestors(from).any(|id| id == scope);
        let bindings = self.source.modules[scope].bindings.iter();
        let mut targets = Vec::new();
        let mut globs = Vec::new();
        let mut is_named = false;
        for binding in bindings.filter(|binding| binding.is_public || sees_private) {
            match &binding.kind {
                BindingKind::Item(own) if own == name => targets.push(Target::ItemIn(scope)),
                BindingKind::Module(own, id) if own == name => targets.push(Target::Module(*id)),
                BindingKind::Import(own, path) if own == name && !is_repeated => {
                    is_named = true;
                    targets.extend(self.path(scope, path));
                }
                BindingKind::Glob(path) if !is_repeated => globs.push(path),
                _ => {}
            }
        }
        if targets.is_empty() && !is_named {
            for path in globs {
                if let Some(module) = first_module(&self.path(scope, path)) {
                    targets.extend(self.name(scope, module, name));
                }
            }
        }
        self.pending.pop();
        targets
    }
}

fn first_module(targets: &[Target]) -> Option<ModuleId> {
    targets.iter().find_map(|target| match target {
        Target::Module(id) => Some(*id),
        Target::ItemIn(_) => None,
    })
}
