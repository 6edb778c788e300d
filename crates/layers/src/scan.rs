//! Collects the names that one module defines and the paths that it mentions.

use proc_macro2::{Spacing, TokenStream, TokenTree};
use syn::visit::{self, Visit};
use syn::{Attribute, Ident, ImplItemFn, Item, Type, UseTree, Visibility};

use crate::module::{Binding, BindingKind, Module, Segments};

/// Fills `module` from its items. Its child modules are left to the caller.
pub fn scan(items: &[Item], module: &mut Module) {
    let mut scanner = Scanner {
        module,
        variables: Vec::new(),
    };
    for item in items {
        scanner.visit_item(item);
        scanner.variables.clear();
    }
}

pub fn is_for_tests(attributes: &[Attribute]) -> bool {
    let lists = attributes.iter().flat_map(|a| a.meta.require_list());
    lists.filter(|list| list.path.is_ident("cfg")).any(|list| {
        let condition = list.tokens.to_string().replace(' ', "");
        condition == "test" || condition.starts_with("all(test,")
    })
}

/// What a function declares inside itself counts as declared by its module.
struct Scanner<'a> {
    module: &'a mut Module,
    /// The variables of the current function so far. They hide items of the same name.
    variables: Vec<String>,
}

impl Scanner<'_> {
    fn bind(&mut self, kind: BindingKind, visibility: &Visibility) {
        let is_public = !matches!(visibility, Visibility::Inherited);
        self.module.bindings.push(Binding { kind, is_public });
    }

    fn mention(&mut self, path: Segments) {
        if !matches!(&path[..], [name] if self.variables.contains(name)) {
            self.module.used.push(path);
        }
    }

    fn import(&mut self, tree: &UseTree, mut path: Segments, visibility: &Visibility) {
        let (last, alias) = match tree {
            UseTree::Path(step) => {
                path.push(step.ident.to_string());
                return self.import(&step.tree, path, visibility);
            }
            UseTree::Group(group) => {
                for tree in &group.items {
                    self.import(tree, path.clone(), visibility);
                }
                return;
            }
            UseTree::Glob(_) => (None, None),
            UseTree::Name(leaf) => (Some(&leaf.ident), None),
            UseTree::Rename(leaf) => (Some(&leaf.ident), Some(leaf.rename.to_string())),
        };
        path.extend(last.filter(|&last| last != "self").map(Ident::to_string));
        let kind = match last.and(alias.or(path.last().cloned())) {
            Some(name) => BindingKind::Import(name, path.clone()),
            None => BindingKind::Glob(path.clone()),
        };
        self.bind(kind, visibility);
        match visibility {
            Visibility::Inherited => self.module.used.push(path),
            _ => self.module.reexported.push(path),
        }
    }

    /// A macro's input has no fixed grammar, so this takes whatever looks like a path.
    fn scan_tokens(&mut self, tokens: TokenStream) {
        let tokens: Vec<_> = tokens.into_iter().collect();
        let mut rest = &tokens[..];
        while let [first, tail @ ..] = rest {
            rest = tail;
            match (first, tail) {
                (TokenTree::Group(group), _) => self.scan_tokens(group.stream()),
                (TokenTree::Literal(text), _) => self.scan_format_string(&text.to_string()),
                // The `..` of a range, which a path may follow.
                (_, [next, after @ ..]) if is(first, '.') && is(next, '.') => rest = after,
                // A field, a method or a macro's own variable.
                (_, [TokenTree::Ident(name), after @ ..])
                    if name != "crate" && (is(first, '.') || is(first, '$')) =>
                {
                    rest = after;
                }
                // The name of a field that is being set.
                (TokenTree::Ident(_), [TokenTree::Punct(next), ..])
                    if next.as_char() == ':' && next.spacing() == Spacing::Alone => {}
                (TokenTree::Ident(start), _) => {
                    let mut path = vec![start.to_string()];
                    while let [a, b, TokenTree::Ident(next), after @ ..] = rest
                        && is(a, ':')
                        && is(b, ':')
                    {
                        path.push(next.to_string());
                        rest = after;
                    }
                    self.mention(path);
                }
                _ => {}
            }
        }
    }

    fn scan_format_string(&mut self, text: &str) {
        for placeholder in text.split('{').skip(1) {
            if let Some((name, _)) = placeholder.split_once(['}', ':']) {
                self.mention(vec![name.to_owned()]);
            }
        }
    }
}

impl Visit<'_> for Scanner<'_> {
    fn visit_item(&mut self, item: &Item) {
        let (attributes, definition) = match item {
            Item::Const(item) => (&item.attrs, Some((&item.ident, &item.vis))),
            Item::Enum(item) => (&item.attrs, Some((&item.ident, &item.vis))),
            Item::Fn(item) => (&item.attrs, Some((&item.sig.ident, &item.vis))),
            Item::Static(item) => (&item.attrs, Some((&item.ident, &item.vis))),
            Item::Struct(item) => (&item.attrs, Some((&item.ident, &item.vis))),
            Item::Trait(item) => (&item.attrs, Some((&item.ident, &item.vis))),
            Item::Type(item) => (&item.attrs, Some((&item.ident, &item.vis))),
            Item::Union(item) => (&item.attrs, Some((&item.ident, &item.vis))),
            Item::ForeignMod(item) => (&item.attrs, None),
            Item::Impl(item) => (&item.attrs, None),
            Item::Macro(item) => (&item.attrs, None),
            Item::Use(item) => (&item.attrs, None),
            _ => return,
        };
        if is_for_tests(attributes) {
            return;
        }
        if let Some((name, visibility)) = definition {
            self.bind(BindingKind::Item(name.to_string()), visibility);
        }
        visit::visit_item(self, item);
    }

    fn visit_item_use(&mut self, item: &syn::ItemUse) {
        if item.leading_colon.is_none() {
            self.import(&item.tree, Vec::new(), &item.vis);
        }
    }

    fn visit_item_impl(&mut self, item: &syn::ItemImpl) {
        if let (None, Type::Path(implemented)) = (&item.trait_, &*item.self_ty)
            && let Some(last) = implemented.path.segments.last()
        {
            self.module.implemented.push(last.ident.to_string());
        }
        visit::visit_item_impl(self, item);
    }

    fn visit_impl_item_fn(&mut self, method: &ImplItemFn) {
        if !is_for_tests(&method.attrs) {
            let outer = self.variables.len();
            visit::visit_impl_item_fn(self, method);
            self.variables.truncate(outer);
        }
    }

    fn visit_item_macro(&mut self, item: &syn::ItemMacro) {
        match &item.ident {
            Some(name) => self.bind(BindingKind::Item(name.to_string()), &Visibility::Inherited),
            None => self.module.has_generated_items = true,
        }
        self.visit_macro(&item.mac);
    }

    fn visit_macro(&mut self, call: &syn::Macro) {
        self.visit_path(&call.path);
        self.scan_tokens(call.tokens.clone());
    }

    /// In `let name = name();` the call comes before the variable.
    fn visit_local(&mut self, local: &syn::Local) {
        if let Some(value) = &local.init {
            self.visit_local_init(value);
        }
        self.visit_pat(&local.pat);
    }

    fn visit_pat_ident(&mut self, pattern: &syn::PatIdent) {
        let name = pattern.ident.to_string();
        if name.starts_with(char::is_uppercase) {
            self.mention(vec![name])
        } else {
            self.variables.push(name)
        }
        visit::visit_pat_ident(self, pattern);
    }

    fn visit_path(&mut self, path: &syn::Path) {
        if path.leading_colon.is_none() {
            self.mention(path.segments.iter().map(|s| s.ident.to_string()).collect());
        }
        visit::visit_path(self, path);
    }

    // The paths in these two import nothing.
    fn visit_attribute(&mut self, _: &Attribute) {}
    fn visit_visibility(&mut self, _: &Visibility) {}
}

fn is(token: &TokenTree, character: char) -> bool {
    matches!(token, TokenTree::Punct(mark) if mark.as_char() == character)
}
