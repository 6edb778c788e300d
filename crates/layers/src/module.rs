//! A crate, reduced to the names that each module defines and the paths that it mentions.

use std::path::PathBuf;

/// An index into a crate's modules.
pub type ModuleId = usize;

pub const ROOT: ModuleId = 0;

/// The parts of a path such as `crate::vm::Vm`.
pub type Segments = Vec<String>;

/// The modules of one library or binary, without its tests.
#[derive(Default)]
pub struct Crate {
    pub(crate) modules: Vec<Module>,
}

#[derive(Default)]
pub struct Module {
    pub name: String,
    pub parent: Option<ModuleId>,
    pub file: PathBuf,
    pub bindings: Vec<Binding>,
    /// The paths in its code and in its private `use` declarations.
    pub used: Vec<Segments>,
    /// The paths in its `pub use` declarations.
    pub reexported: Vec<Segments>,
    /// The names of the types for which it has `impl` blocks without a trait.
    pub implemented: Vec<String>,
    /// Whether it calls a macro that may define items, whose names are then unknown.
    pub has_generated_items: bool,
}

pub struct Binding {
    pub kind: BindingKind,
    /// Whether it has any kind of `pub`.
    pub is_public: bool,
}

pub enum BindingKind {
    Item(String),
    Module(String, ModuleId),
    Import(String, Segments),
    Glob(Segments),
}

impl Crate {
    /// The module itself, then its parent, and so on up to the root.
    pub(crate) fn ancestors(&self, id: ModuleId) -> impl Iterator<Item = ModuleId> {
        std::iter::successors(Some(id), |&id| self.modules[id].parent)
    }
}
