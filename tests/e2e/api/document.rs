//! The OpenAPI document is current, and says what a host really does.

use std::collections::BTreeSet;

use coppice_client::api::Code;
use serde_json::{Value, json};

use crate::support::Host;

const COMMITTED: &str = include_str!("../../../docs/openapi.json");

struct Document(Value);

impl Document {
    fn resolve<'a>(&'a self, node: &'a Value) -> &'a Value {
        node["$ref"].as_str().map_or(node, |link| self.0.pointer(&link[1..]).expect(link))
    }

    /// The fields of `value` that `schema` describes, or `None` if it does not conform.
    fn fields(&self, schema: &Value, value: &Value) -> Option<BTreeSet<String>> {
        let schema = self.resolve(schema);
        let list = |name| schema[name].as_array().into_iter().flatten();
        let kind = match value {
            Value::Null => "null",
            Value::Bool(_) => "boolean",
            Value::Number(_) => "integer",
            Value::String(_) => "string",
            Value::Array(_) => "array",
            Value::Object(_) => "object",
        };
        let has_kind =
            schema["type"].is_null() || schema["type"] == kind || list("type").any(|it| it == kind);
        let is_listed = schema["enum"].is_null() || list("enum").any(|it| it == value);
        let is_whole = list("required").all(|name| value.get(name.as_str().unwrap()).is_some());
        let mut items =
            value.as_array().into_iter().flatten().filter(|_| schema["items"].is_object());
        (has_kind && is_listed && is_whole && items.all(|it| self.allows(&schema["items"], it)))
            .then_some(())?;
        let mut fields = BTreeSet::new();
        for (name, field) in value.as_object().into_iter().flatten() {
            if let Some(schema) = schema["properties"].get(name) {
                self.allows(schema, field).then(|| fields.insert(name.clone()))?;
            }
        }
        for part in list("allOf") {
            fields.extend(self.fields(part, value)?);
        }
        if schema["oneOf"].is_array() {
            let matches = Vec::from_iter(list("oneOf").filter_map(|it| self.fields(it, value)));
            fields.extend(<[_; 1]>::try_from(matches).ok()?.into_iter().flatten());
        }
        Some(fields)
    }

    /// Stricter than JSON Schema: every field must be described.
    fn allows(&self, schema: &Value, value: &Value) -> bool {
        let count = value.as_object().map_or(0, |fields| fields.len());
        self.fields(schema, value).is_some_and(|fields| fields.len() == count)
    }

    fn operation(&self, method: &str, path: &str) -> &Value {
        let parts = Vec::from_iter(path.split('?').next().unwrap().split('/'));
        let fits = |template: &str| {
            template.split('/').count() == parts.len()
                && template.split('/').zip(&parts).all(|(a, b)| a == *b || a.starts_with('{'))
        };
        let mut paths = self.0["paths"].as_object().unwrap().iter();
        &paths.find(|(template, _)| fits(template)).expect(path).1[method.to_lowercase()]
    }
}

#[test]
fn the_committed_document_is_the_one_that_is_printed_and_served() {
    let host = Host::start();
    assert!(
        host.run(&["openapi"]).trim() == COMMITTED.trim(),
        "run `coppice openapi > docs/openapi.json`"
    );
    let document = host.api().get("/v1/openapi.json");
    assert_eq!(document, serde_json::from_str::<Value>(COMMITTED).unwrap());
    let codes = Vec::from_iter(Code::ALL.iter().map(|code| code.name()));
    assert_eq!(document["components"]["schemas"]["Code"]["enum"], json!(codes));
    let paths = document["paths"].as_object().unwrap().values();
    let operations = Vec::from_iter(paths.flat_map(|path| path.as_object().unwrap().values()));
    let names =
        BTreeSet::from_iter(operations.iter().map(|it| it["operationId"].as_str().unwrap()));
    assert_eq!(names.len(), operations.len(), "two routes have one name");
}

#[test]
fn real_requests_and_replies_conform_to_it() {
    let (host, document) = (Host::start(), Document(serde_json::from_str(COMMITTED).unwrap()));
    let mut api = host.api();
    let attach = json!({"protocol": "nbd", "socket": host.path("disk.nbd")});
    let reuse = json!({"size_bytes": 512, "image_id": "0".repeat(64)});
    for (request, body, expected) in [
        ("POST /v1/volumes", json!({"name": "disk", "size_bytes": 4096}), 200),
        ("POST /v1/volumes", json!({"name": "tree", "files": true}), 200),
        ("POST /v1/volumes", json!({"name": "tree", "files": true}), 409),
        ("POST /v1/volumes/disk/checkpoints", json!({"label": "one"}), 200),
        ("POST /v1/volumes/disk@one/branches", json!({"name": "fork"}), 200),
        ("POST /v1/volumes/disk/resize", json!({"size_bytes": 8192}), 200),
        ("POST /v1/volumes/disk/restore", json!({"label": "one"}), 200),
        ("POST /v1/volumes/disk/attachments", attach, 200),
        ("POST /v1/volumes/copy/reuse", reuse, 200),
        ("GET /v1/volumes", Value::Null, 200),
        ("GET /v1/volumes?limit=2", Value::Null, 200),
        ("GET /v1/volumes/disk", Value::Null, 200),
        ("GET /v1/volumes/tree", Value::Null, 200),
        ("GET /v1/volumes/none", Value::Null, 404),
        ("DELETE /v1/volumes/disk/attachments", Value::Null, 200),
        ("DELETE /v1/volumes/fork", Value::Null, 200),
        ("POST /v1/volumes/tree/sync", Value::Null, 400),
        ("POST /v1/tokens", json!({"admin": true}), 200),
        ("POST /v1/tokens", json!({"volume": "disk", "read_only": true}), 200),
        ("GET /v1/tokens", Value::Null, 200),
        ("GET /v1/sandboxes?all=true", Value::Null, 200),
        ("POST /v1/gc", Value::Null, 200),
        ("POST /v1/fsck", Value::Null, 200),
        ("GET /v1/status", Value::Null, 200),
    ] {
        let (method, path) = request.split_once(' ').unwrap();
        let operation = document.operation(method, path);
        let allows = |place: &Value, value| {
            let schema = &document.resolve(place)["content"]["application/json"]["schema"];
            assert!(schema.is_object() && document.allows(schema, value), "{request}: {value}");
            assert!(!document.allows(schema, &json!({"surplus": 1})));
        };
        if !body.is_null() {
            allows(&operation["requestBody"], &body);
        }
        let (status, reply) = api.call(method, path, Some(body.clone()).filter(Value::is_object));
        assert_eq!(status, expected, "{request}: {reply}");
        allows(&operation["responses"][if status == 200 { "200" } else { "default" }], &reply);
    }
}
