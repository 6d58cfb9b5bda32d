//! Reads a route's parameters, body and reply off its handler's types.

use std::collections::BTreeMap;

use axum::body::Body;
use axum::extract::{Path, Query, Request, State};
use axum::response::Response as RawResponse;
use axum::{Extension, Json};
use utoipa::openapi::path::{Operation, Parameter, ParameterBuilder, ParameterIn};
use utoipa::openapi::request_body::RequestBodyBuilder;
use utoipa::openapi::{Content, Ref, RefOr, Required, Response, ResponseBuilder, Schema};
use utoipa::{IntoParams, PartialSchema, ToSchema};

use crate::api::ApiError;

pub const JSON: &str = "application/json";

/// A route's part of the OpenAPI document.
#[derive(Default)]
pub struct Entry {
    pub operation: Operation,
    pub schemas: BTreeMap<String, RefOr<Schema>>,
    pub is_stream: bool,
}

impl Entry {
    /// Refers to the schema by its name, if it has one of its own.
    pub fn schema<T: ToSchema>(&mut self) -> RefOr<Schema> {
        let mut within = Vec::new();
        T::schemas(&mut within);
        self.schemas.extend(within);
        if matches!(&*T::name(), "Vec" | "Option" | "Value") {
            return T::schema();
        }
        self.schemas.insert(T::name().into(), T::schema());
        Ref::from_schema_name(T::name()).into()
    }

    pub fn add(&mut self, parameter: impl Into<Parameter>) {
        self.operation.parameters.get_or_insert_default().push(parameter.into());
    }

    pub fn take(&mut self, content_type: &str, schema: Option<RefOr<Schema>>) {
        let body = RequestBodyBuilder::new().content(content_type, Content::new(schema));
        self.operation.request_body = Some(body.required(Some(Required::True)).build());
    }

    pub fn give(&mut self, content_type: &str, schema: Option<RefOr<Schema>>, text: &str) {
        let reply = ResponseBuilder::new().description(text);
        self.reply("200", reply.content(content_type, Content::new(schema)));
    }

    pub fn reply(&mut self, status: &str, reply: impl Into<RefOr<Response>>) {
        self.operation.responses.responses.insert(status.into(), reply.into());
    }

    pub fn upgrade(&mut self, protocol: &str) {
        let header = ParameterBuilder::new().name("Upgrade").parameter_in(ParameterIn::Header);
        let header = header.required(Required::True).schema(Some(String::schema()));
        self.add(header.example(Some(protocol.into())));
        self.reply("101", Response::new(format!("The connection now speaks `{protocol}`.")));
    }
}

/// What a handler can take or give.
pub trait Part {
    fn as_input(_: &mut Entry) {}
    fn as_output(_: &mut Entry) {}
}

impl<T> Part for State<T> {}
impl<T> Part for Extension<T> {}
/// The route's path names them.
impl<T> Part for Path<T> {}

impl<T: IntoParams> Part for Query<T> {
    fn as_input(entry: &mut Entry) {
        T::into_params(|| Some(ParameterIn::Query)).into_iter().for_each(|each| entry.add(each));
    }
}

impl<T: ToSchema> Part for Json<T> {
    fn as_input(entry: &mut Entry) {
        let schema = entry.schema::<T>();
        entry.take(JSON, Some(schema));
    }

    fn as_output(entry: &mut Entry) {
        let schema = entry.schema::<T>();
        entry.give(JSON, Some(schema), "Success.");
    }
}

impl<T: Part> Part for Result<T, ApiError> {
    fn as_output(entry: &mut Entry) {
        T::as_output(entry);
    }
}

impl Part for Request {}

impl Part for Body {
    fn as_input(entry: &mut Entry) {
        entry.is_stream = true;
    }
}

impl Part for RawResponse {
    fn as_output(entry: &mut Entry) {
        entry.is_stream = true;
    }
}

pub trait Signature<Inputs> {
    fn entry() -> Entry;
}

macro_rules! signatures {
    ($(($($input:ident),*))*) => {$(
        impl<H, F, $($input: Part),*> Signature<($($input,)*)> for H
        where
            H: FnOnce($($input),*) -> F,
            F: Future<Output: Part>,
        {
            fn entry() -> Entry {
                let mut entry = Entry::default();
                $($input::as_input(&mut entry);)*
                F::Output::as_output(&mut entry);
                entry
            }
        }
    )*};
}
signatures!(()(A)(A, B)(A, B, C)(A, B, C, D)(A, B, C, D, E));
