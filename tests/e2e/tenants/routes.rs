//! Every route of the OpenAPI document, against every kind of token.

use std::collections::BTreeMap;

use super::{Service, Suspects};

#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Least {
    Nobody,
    AnyToken,
    Reader,
    Writer,
    Admin,
}

/// By operation: who may call it, with which body, and the status that they get. A route that is not
/// here must be for admins alone. The test runs them in this order.
const OPEN: &[(&str, Least, &str, u16)] = &[
    ("list", Least::AnyToken, "", 200),
    ("openapi", Least::AnyToken, "", 200),
    ("info", Least::Reader, "", 200),
    ("limits", Least::Reader, "", 200),
    ("export", Least::Reader, "", 200),
    ("diff", Least::Reader, "", 200),
    // These pass the guard, and then find a block volume.
    ("mount", Least::Reader, "", 400),
    ("refresh", Least::Reader, "{}", 400),
    ("prefetch", Least::Reader, "{}", 400),
    ("sync", Least::Writer, "{}", 400),
    ("checkpoint", Least::Writer, r#"{"label":"two"}"#, 200),
    ("branch", Least::Writer, r#"{"name":"new"}"#, 200),
    ("resize", Least::Writer, r#"{"size_bytes":2097152}"#, 200),
    ("restore", Least::Writer, r#"{"label":"one"}"#, 200),
    ("delete", Least::Writer, "", 409),
];

/// By operation, its method and its path with `vol` for each parameter.
fn operations(service: &Service) -> BTreeMap<String, String> {
    let (document, mut found) = (service.api().get("/v1/openapi.json"), BTreeMap::new());
    for (path, methods) in document["paths"].as_object().unwrap() {
        let parts = path.split('/').map(|part| if part.starts_with('{') { "vol" } else { part });
        let path = Vec::from_iter(parts).join("/");
        for (method, operation) in methods.as_object().unwrap() {
            let name = operation["operationId"].as_str().unwrap().to_owned();
            assert!(found.insert(name, format!("{} {path}", method.to_uppercase())).is_none());
        }
    }
    found
}

#[test]
fn every_route_refuses_the_tokens_that_do_not_reach_it() {
    let service = Service::start(&[]);
    let Suspects { own, reader, other, ended } = Suspects::gather(&service, "--size=1M", |_| {});
    let mut operations = operations(&service);
    let mut cases = Vec::new();
    for (name, least, body, status) in OPEN {
        cases.push((format!("{} {body}", operations.remove(*name).expect(name)), *least, *status));
    }
    let strange =
        ["GET /v2", "GET /v1/volumes/vol/../other", "PUT /v1/volumes/vol"].map(String::from);
    cases.extend(operations.into_values().chain(strange).map(|it| (it + " {}", Least::Admin, 0)));
    let expect = |bearer: &str, request: &str, status| {
        let (got, reply) = service.call(bearer, request);
        assert_eq!(got, status, "{request}: {reply}");
    };

    let state = || (service.json(&["list"]), service.json(&["token", "list"]));
    let before = state();
    for (request, least, _) in cases.iter().filter(|(_, least, _)| *least > Least::Nobody) {
        for bearer in ended.iter().map(|token| token.bearer()).chain(["", "coppice_wrong"]) {
            expect(bearer, request, 401);
        }
        for (token, reach) in
            [(&other, Least::AnyToken), (&reader, Least::Reader), (&own, Least::Writer)]
        {
            if *least > reach {
                expect(token.bearer(), request, 403);
            }
        }
    }
    for request in ["GET /v1/volumes/vol/diff/other", "GET /v1/volumes/other/diff/vol"] {
        expect(own.bearer(), request, 403);
    }
    assert_eq!(state(), before);

    for request in
        ["GET /v1/volumes/vol%40one", "GET /v1/volumes/%76ol", "GET /v1/volumes/vol@one/image"]
    {
        expect(other.bearer(), request, 403);
        expect(reader.bearer(), request, 200);
    }
    for (request, least, status) in &cases[..OPEN.len()] {
        let bearer = match least {
            Least::Nobody => "",
            Least::AnyToken => other.bearer(),
            Least::Reader => reader.bearer(),
            _ => own.bearer(),
        };
        expect(bearer, request, *status);
    }
    expect(own.bearer(), "DELETE /v1/volumes/vol?with_checkpoints=true", 200);
    expect(own.bearer(), "GET /v1/volumes/vol", 401);
}
