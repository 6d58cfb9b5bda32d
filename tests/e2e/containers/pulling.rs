//! Pulls from real registries.

use std::fs;
use std::process::Command;

use coppice_testbed::Proxy;
use serde_json::{Value, json};

use super::layout::Layout;
use super::registry::{BASIC, HTPASSWD, PASSWORD, Registry, Service};
use super::{assert_built, build, look};
use crate::support::{self, Guests, Host, assert_contains};

/// An import that sees no credentials but those in the scratch directory.
fn pull(host: &Host, reference: &str) -> Command {
    let mut command = host.command(&["import", "disk", reference]);
    command.env("DOCKER_CONFIG", host.path(""));
    command.env_remove("COPPICE_REGISTRY_USERNAME").env_remove("COPPICE_REGISTRY_PASSWORD");
    command
}

#[track_caller]
fn assert_pulls(host: &Host, command: &mut Command) {
    support::run(command);
    assert_eq!(look(host, "disk", "cat which"), "linux/amd64");
    host.run(&["delete", "disk"]);
}

/// With an index of two platforms, and that index's digest.
fn small_registry(host: &Host) -> (Registry, String) {
    let layout = Layout::new(host, "layout");
    layout.publish(&[("v1", &layout.for_platforms(&["linux/arm64", "linux/amd64"]))]);
    let registry = Registry::with(host, "layout:v1", "--all --digestfile digest");
    (registry, fs::read_to_string(host.path("digest")).unwrap())
}

fn log_in(host: &Host, config: Value) {
    fs::write(host.path("config.json"), format!("\u{feff}{config}\r\n")).unwrap();
}

#[test]
fn an_image_pulled_from_a_registry_boots() {
    let guests = Guests(Host::start());
    build(&guests);
    let registry = Registry::with(&guests, "layout:v1", "--format v2s2");
    support::run(&mut pull(&guests, &registry.reference()));
    assert_built(&guests, "disk");
    guests.boot("disk", &[]);
    let seen = guests.inside("disk", "cat /etc/changed; echo $GREETING; pwd");
    assert_eq!(seen, "two\na \"b\" c\n/home/me");
    guests.stop_clean("disk");
}

#[test]
fn tags_digests_and_platforms_are_resolved_and_checked() {
    let host = Host::start();
    let (registry, digest) = small_registry(&host);
    let by_digest = format!("{}/team/app@{digest}", registry.address);
    assert_pulls(&host, &mut pull(&host, &registry.reference()));
    assert_pulls(&host, &mut pull(&host, &by_digest));
    let unknown = registry.reference().replace("v1", "v2");
    assert_contains(&support::fail(&mut pull(&host, &unknown)), "does not have team/app");

    // A byte that neither gzip nor JSON minds.
    let blobs = "registry/docker/registry/v2/blobs/sha256/*/*/data";
    host.shell(&format!(
        "for blob in {blobs}; do
           if gzip -t < $blob; then printf x | dd of=$blob seek=4 bs=1 conv=notrunc; fi
         done"
    ));
    assert_contains(&support::fail(&mut pull(&host, &registry.reference())), "wrong digest");
    host.shell(&format!("sed -i s/arm64/arm65/ {blobs}"));
    assert_contains(&support::fail(&mut pull(&host, &by_digest)), &format!("should be {digest}"));
    assert!(host.names().is_empty());
}

#[test]
fn a_pull_outlasts_errors_and_cut_connections() {
    let host = Host::start();
    build(&host);
    let registry = Registry::with(&host, "layout:v1", "");
    let proxy = Proxy::start(registry.address).unwrap();
    let reference = format!("{}/team/app:v1", proxy.address());
    proxy.cut_replies(100_000, usize::MAX);
    assert_contains(&support::fail(&mut pull(&host, &reference)), "cannot reach");
    proxy.fail_requests(2);
    proxy.cut_replies(300_000, 4);
    support::run(&mut pull(&host, &reference));
    assert_built(&host, "disk");
}

#[test]
fn a_password_is_found_where_docker_keeps_it_and_goes_nowhere_else() {
    let host = Host::start();
    small_registry(&host);
    // It redirects once more, to itself, as a store's front door does.
    let files = host.path("registry");
    let store = Service::start(move |request| {
        let path = request.split(' ').nth(1).unwrap();
        match path.strip_prefix("/again/") {
            Some(path) => ("200 OK".into(), fs::read(files.join(path)).unwrap()),
            None => (format!("302 Found\r\nlocation: /again{path}"), vec![]),
        }
    });
    fs::write(host.path("htpasswd"), HTPASSWD).unwrap();
    let redirect =
        json!({"name": "redirect", "options": {"baseurl": format!("http://{}", store.address)}});
    let auth = json!({"htpasswd": {"realm": "test", "path": "htpasswd"}});
    let registry =
        Registry::start(&host, json!({"auth": auth, "middleware": {"storage": [redirect]}}));
    let (pull, address) = (|| pull(&host, &registry.reference()), registry.address.to_string());

    log_in(&host, json!({"auths": {"127.0.0.1:1": {"auth": BASIC}}}));
    assert_contains(&support::fail(&mut pull()), "wants credentials");
    log_in(&host, json!({"auths": {&address: {"username": "me", "password": "mistaken"}}}));
    let refusal = support::fail(&mut pull());
    assert!(refusal.contains("refused the credentials") && !refusal.contains("mistaken"));
    let variables = [("COPPICE_REGISTRY_USERNAME", "me"), ("COPPICE_REGISTRY_PASSWORD", PASSWORD)];
    assert_pulls(&host, pull().envs(variables));
    log_in(&host, json!({"auths": {format!("https://{address}/v2/"): {"auth": BASIC}}}));
    assert_pulls(&host, &mut pull());

    log_in(&host, json!({"credsStore": "absent", "credHelpers": {&address: "test"}}));
    assert_contains(&support::fail(&mut pull()), "docker-credential-test");
    let reply = json!({"Username": "me", "Secret": PASSWORD});
    let helper = format!("#!/bin/sh\nread -r at; [ $1,$at = get,{address} ] && echo '{reply}'");
    fs::write(host.path("docker-credential-test"), helper).unwrap();
    host.shell("chmod +x docker-credential-test");
    assert_pulls(&host, pull().env("PATH", host.path("")));

    let requests = store.requests.lock();
    assert!(requests.iter().any(|request| request.contains("/again/")));
    assert!(!requests.concat().to_lowercase().contains("authorization"), "{requests:?}");
}

/// Makes `cert.pem` and `key.pem`, and prints a token that they vouch for.
const MINT_TOKEN: &str = r#"
openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -keyout key.pem -out cert.pem
encode() { basenc --base64url -w0 | tr -d =; }
head=$(printf '{"alg":"RS256","x5c":["%s"]}' "$(openssl x509 -in cert.pem -outform der | base64 -w0)" | encode)
claims=$(printf '{"iss":"test","aud":"a, b","exp":%s,"access":[{"type":"repository","name":"team/app","actions":["pull"]}]}' $((EPOCHSECONDS + 3600)) | encode)
printf %s "$head.$claims.$(printf %s "$head.$claims" | openssl dgst -sha256 -sign key.pem | encode)"
"#;

#[test]
fn a_password_or_an_identity_token_is_traded_for_a_bearer_token() {
    let host = Host::start();
    small_registry(&host);
    let token = host.shell(MINT_TOKEN);
    let issuer = Service::start(move |request| {
        assert_contains(request, "scope=repository%3Ateam%2Fapp%3Apull&service=a%2C+b");
        let field = if request.starts_with("POST") { "access_token" } else { "token" };
        match request.contains(BASIC) || request.contains("refresh_token=who+I+am") {
            true => ("200 OK".into(), json!({field: token}).to_string().into()),
            false => ("401 Unauthorized".into(), vec![]),
        }
    });
    let realm = format!("http://{}/token", issuer.address);
    let auth =
        json!({"realm": realm, "service": "a, b", "issuer": "test", "rootcertbundle": "cert.pem"});
    let registry = Registry::start(&host, json!({"auth": {"token": auth}}));
    assert_contains(&support::fail(&mut pull(&host, &registry.reference())), "wants credentials");
    for login in [json!({"auth": BASIC}), json!({"identitytoken": "who I am"})] {
        log_in(&host, json!({"auths": {registry.address.to_string(): login}}));
        assert_pulls(&host, &mut pull(&host, &registry.reference()));
    }
    assert_eq!(issuer.requests.lock().len(), 3, "one token serves a whole pull");
}

#[test]
fn tls_is_verified_and_never_given_up() {
    let host = Host::start();
    let ip = small_registry(&host).0.address.ip();
    host.shell(&format!(
        "new='openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes'
         $new -subj /CN=authority -keyout ca.key -out ca.pem
         $new -subj /CN=registry -keyout key.pem -out cert.pem -CA ca.pem -CAkey ca.key \
           -addext basicConstraints=CA:FALSE -addext subjectAltName=IP:{ip}"
    ));
    let http = json!({"tls": {"certificate": "cert.pem", "key": "key.pem"}});
    let registry = Registry::start(&host, json!({"http": http}));
    assert_contains(&support::fail(&mut pull(&host, &registry.reference())), "SSL_CERT_FILE");
    assert_pulls(&host, pull(&host, &registry.reference()).env("SSL_CERT_FILE", "ca.pem"));

    let plain = Service::start(|_| ("404 Not Found".into(), vec![]));
    let url = format!("http://{}", plain.address);
    let redirect = json!({"storage": [{"name": "redirect", "options": {"baseurl": url}}]});
    let token =
        json!({"token": {"realm": url, "service": "s", "issuer": "i", "rootcertbundle": "ca.pem"}});
    for (config, expected) in [
        (json!({"http": http, "middleware": redirect}), "from TLS to plain HTTP"),
        (json!({"http": http, "auth": token}), "token service has no TLS"),
    ] {
        let registry = Registry::start(&host, config);
        let mut pull = pull(&host, &registry.reference());
        assert_contains(&support::fail(pull.env("SSL_CERT_FILE", "ca.pem")), expected);
    }
    assert!(plain.requests.lock().is_empty());
}
