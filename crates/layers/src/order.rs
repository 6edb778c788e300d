//! Checks a crate's top-level modules against their order.

use std::collections::BTreeSet;

use crate::module::{Crate, ModuleId, ROOT};
use crate::resolve::{Target, resolve};

/// Describes each import of a higher layer, and each top-level module that is not a layer.
///
/// `layers` names the top-level modules, highest first. The crate's root file is above them all,
/// but any layer may use its re-exports of lower ones. A layer's own `pub use` counts as an import.
pub fn upward_imports(source: &Crate, layers: &[&str]) -> Vec<String> {
    let depth = |layer| layers.iter().position(|&listed| listed == layer);
    let mut problems = BTreeSet::new();
    for (id, module) in source.modules.iter().enumerate() {
        let Some(own) = layer_of(source, id) else {
            continue;
        };
        let Some(own_depth) = depth(own) else {
            problems.insert(format!("the module `{own}` is not in the list of layers"));
            continue;
        };
        for path in module.used.iter().chain(&module.reexported) {
            // Every prefix counts, or a path could go through a higher layer's re-export.
            let prefixes = (1..=path.len()).map(|length| &path[..length]);
            for target in prefixes.flat_map(|prefix| resolve(source, id, prefix)) {
                let (Target::Module(owner) | Target::ItemIn(owner)) = target;
                let higher = match layer_of(source, owner) {
                    Some(layer) if depth(layer).is_some_and(|depth| depth < own_depth) => layer,
                    None if target == Target::ItemIn(ROOT) => "crate",
                    _ => continue,
                };
                let file = module.file.display();
                let path = path.join("::");
                problems.insert(format!(
                    "{file} uses {path}, but `{higher}` is above `{own}`"
                ));
            }
        }
    }
    problems.into_iter().collect()
}

/// Describes each file outside the top-level module `layer` that has an `impl type_name` block.
pub fn misplaced_impls(source: &Crate, type_name: &str, layer: &str) -> Vec<String> {
    let mut problems = Vec::new();
    for (id, module) in source.modules.iter().enumerate() {
        let has_impl = module.implemented.iter().any(|name| name == type_name);
        if has_impl && layer_of(source, id) != Some(layer) {
            let file = module.file.display();
            problems.push(format!(
                "{file} has `impl {type_name}`, which belongs in `{layer}`"
            ));
        }
    }
    problems
}

/// The name of the top-level module that contains the module. The root has none.
fn layer_of(source: &Crate, id: ModuleId) -> Option<&str> {
    let mut modules = source.ancestors(id).map(|id| &source.modules[id]);
    let top = modules.find(|module| module.parent == Some(ROOT))?;
    Some(&top.name)
}
