//! The one way to declare a route. It states who may call it, and the handler's types give its
//! entry in the OpenAPI document, so neither can be left out or drift.

use axum::handler::Handler;
use axum::http::Method;
use axum::routing::{MethodFilter, MethodRouter, on};

use super::signature::{Entry, Signature};
use crate::access::Needs;
use crate::host::Host;

pub struct Route {
    pub(super) rule: Rule,
    pub(super) handler: MethodRouter<Host>,
    pub(super) entry: Entry,
}

/// What the layers before a handler know of its route.
#[derive(Clone)]
pub struct Rule {
    /// The operation's id, which also names it in audit lines.
    pub name: &'static str,
    pub method: Method,
    /// `{volume}` stands for a volume's name, and `{reference}` and `{other}` for references.
    pub path: &'static str,
    pub needs: Needs,
    /// Whether its body and its reply are JSON or empty.
    pub is_json: bool,
}

/// A route that still lacks its words.
pub struct Draft(Route);

macro_rules! methods {
    ($($function:ident $method:ident),*) => {$(
        pub fn $function<H, T, Inputs>(path: &'static str, needs: Needs, handler: H) -> Draft
        where
            H: Handler<T, Host> + Signature<Inputs>,
            T: 'static,
        {
            let entry = H::entry();
            let rule = Rule { name: "", method: Method::$method, path, needs, is_json: !entry.is_stream };
            Draft(Route { rule, handler: on(MethodFilter::$method, handler), entry })
        }
    )*};
}
methods!(get GET, post POST, put PUT, delete DELETE);

impl Draft {
    pub fn about(self, name: &'static str, text: &str) -> Route {
        let Self(mut route) = self;
        route.rule.name = name;
        route.entry.operation.operation_id = Some(name.into());
        route.entry.operation.summary = Some(text.into());
        route
    }
}

impl Route {
    /// For a handler that takes a raw body.
    pub fn takes(mut self, content_type: &str) -> Self {
        self.entry.take(content_type, None);
        self
    }

    /// For a handler that gives a raw `Response`.
    pub fn gives(mut self, content_type: &str, text: &str) -> Self {
        self.entry.give(content_type, None, text);
        self
    }

    /// For a handler that turns the connection into one for another protocol.
    pub fn upgrades_to(mut self, protocol: &str) -> Self {
        self.entry.upgrade(protocol);
        self
    }
}
