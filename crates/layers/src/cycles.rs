//! Finds source files that import each other.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::path::Path;

use crate::module::Crate;
use crate::resolve::{Target, resolve};

/// For each file, the files whose items it uses, and the paths by which it names them.
type Graph<'a> = BTreeMap<&'a Path, BTreeMap<&'a Path, BTreeSet<String>>>;

/// Describes the shortest import cycle through each file that is on one.
///
/// A file imports another if it uses an item that the other defines. A `mod` declaration or a
/// `pub use` is no import by itself.
pub fn cycles(source: &Crate) -> Vec<String> {
    let graph = graph(source);
    let mut seen = BTreeSet::new();
    let mut descriptions = Vec::new();
    for file in graph.keys() {
        if let Some(cycle) = shortest_cycle(&graph, file)
            && seen.insert(BTreeSet::from_iter(cycle.clone()))
        {
            descriptions.push(describe(&graph, &cycle));
        }
    }
    descriptions
}

fn graph(source: &Crate) -> Graph<'_> {
    let mut graph = Graph::new();
    for (id, module) in source.modules.iter().enumerate() {
        let imports = graph.entry(&module.file).or_default();
        for path in &module.used {
            for target in resolve(source, id, path) {
                if let Target::ItemIn(owner) = target
                    && source.modules[owner].file != module.file
                {
                    let paths = imports.entry(&source.modules[owner].file).or_default();
                    paths.insert(path.join("::"));
                }
            }
        }
    }
    graph
}

/// The files from `start` back to `start`, which is thus listed twice.
fn shortest_cycle<'a>(graph: &Graph<'a>, start: &'a Path) -> Option<Vec<&'a Path>> {
    let mut reached = BTreeSet::new();
    let mut routes = VecDeque::from([vec![start]]);
    while let Some(route) = routes.pop_front() {
        for &next in graph[route.last()?].keys() {
            let longer = [&route[..], &[next]].concat();
            if next == start {
                return Some(longer);
            }
            if reached.insert(next) {
                routes.push_back(longer);
            }
        }
    }
    None
}

fn describe(graph: &Graph, cycle: &[&Path]) -> String {
    let mut text = String::from("import cycle:");
    for (from, to) in cycle.iter().zip(&cycle[1..]) {
        let paths: Vec<_> = graph[from][to].iter().map(String::as_str).collect();
        let paths = paths.join(", ");
        text += &format!("\n  {} uses {}: {paths}", from.display(), to.display());
    }
    text
}
