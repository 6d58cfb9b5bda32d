//! The OpenAPI document, put together from the routes.

use std::collections::BTreeMap;

use axum::http::Method;
use utoipa::PartialSchema;
use utoipa::openapi::path::{HttpMethod, ParameterBuilder, ParameterIn};
use utoipa::openapi::security::{Http, HttpAuthScheme, SecurityScheme};
use utoipa::openapi::{
    Components, Content, InfoBuilder, ObjectBuilder, OpenApi, Paths, Ref, RefOr, Required,
    Response, ResponseBuilder, SecurityRequirement, Type,
};

use super::repeats::KEY_BYTES_MAX;
use super::route::{Route, Rule};
use super::signature::{Entry, JSON};
use crate::access::Needs;
use crate::api::{Code, DiffLine, ErrorBody, ImageId, Reference, VolumeName};

const TOKEN: &str = "token";
const FAILURE: &str = "Failure";
const INTRODUCTION: &str = "Copy-on-write storage for agent sandboxes. A host answers on the Unix \
    socket `api.sock` in its data directory, where no token is needed, and with `--listen` on TCP. \
    An unknown field or parameter is an error. Replies may gain fields, and errors codes, within `/v1`.";

pub fn document() -> OpenApi {
    let info = InfoBuilder::new().title("Coppice").version("1").description(Some(INTRODUCTION));
    let (mut paths, mut components, mut shared) =
        (Paths::new(), Components::new(), Entry::default());
    for Route { rule, mut entry, .. } in super::routes() {
        complete(&mut entry, &rule);
        components.schemas.extend(entry.schemas);
        let method = match rule.method {
            Method::POST => HttpMethod::Post,
            Method::PUT => HttpMethod::Put,
            Method::DELETE => HttpMethod::Delete,
            _ => HttpMethod::Get,
        };
        paths.add_path_operation(rule.path, vec![method], entry.operation);
    }
    // No handler's body names these.
    shared.schema::<DiffLine>();
    shared.schema::<ImageId>();
    components.responses = BTreeMap::from([(FAILURE.into(), failure(&mut shared))]);
    components.schemas.extend(shared.schemas);
    components.add_security_scheme(TOKEN, SecurityScheme::Http(Http::new(HttpAuthScheme::Bearer)));
    let mut document = OpenApi::new(info.build(), paths);
    document.components = Some(components);
    document
}

/// Adds what follows from the route's rule.
fn complete(entry: &mut Entry, rule: &Rule) {
    for name in rule.path.split('/').filter_map(|part| part.strip_prefix('{')?.strip_suffix('}')) {
        let schema = match name {
            "volume" => entry.schema::<VolumeName>(),
            "reference" | "other" => entry.schema::<Reference>(),
            _ => String::schema(),
        };
        let parameter = ParameterBuilder::new().name(name).parameter_in(ParameterIn::Path);
        entry.add(parameter.required(Required::True).schema(Some(schema)));
    }
    if rule.method != Method::GET && rule.is_json {
        let key = ObjectBuilder::new().schema_type(Type::String).min_length(Some(1));
        let header =
            ParameterBuilder::new().name("Idempotency-Key").parameter_in(ParameterIn::Header);
        let about = "For an hour, a repeat with this key gives the first reply and has no effect.";
        entry
            .add(header.description(Some(about)).schema(Some(key.max_length(Some(KEY_BYTES_MAX)))));
    }
    entry.reply("default", Ref::from_response_name(FAILURE));
    let operation = &mut entry.operation;
    operation.description = Some(format!("On TCP it needs {}.", rule.needs.words()));
    let tag =
        rule.path.split('/').nth(2).filter(|it| ["volumes", "tokens", "sandboxes"].contains(it));
    operation.tags = Some(vec![tag.unwrap_or("host").into()]);
    let token = SecurityRequirement::new(TOKEN, [""; 0]);
    operation.security = (rule.needs != Needs::Nothing).then(|| vec![token]);
}

fn failure(entry: &mut Entry) -> RefOr<Response> {
    let line = |code: &Code| format!("\n- `{code}` ({}): {}", code.status(), code.meaning());
    let codes = String::from_iter(Code::ALL.iter().map(line));
    let reply =
        ResponseBuilder::new().description(format!("A failure, with a stable code.\n{codes}"));
    reply.content(JSON, Content::new(Some(entry.schema::<ErrorBody>()))).into()
}
