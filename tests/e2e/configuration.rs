//! Options from a file and from the environment, and the form of the log.

use std::collections::BTreeMap;
use std::fs;
use std::process::Command;

use serde_json::Value;

use crate::support::{self, BINARY, Host, assert_contains};

/// A host that has read `file`, with the directory of that.
fn start(file: &[u8], variables: &[(&str, &str)], flags: &[&str]) -> (Host, tempfile::TempDir) {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("host.toml");
    fs::write(&path, file).unwrap();
    fs::write(directory.path().join("my.key"), "ab".repeat(32)).unwrap();
    let mut environment = BTreeMap::from_iter(variables.iter().map(|&(a, b)| (a.into(), b.into())));
    environment.insert("COPPICE_CONFIG".into(), path.to_str().unwrap().into());
    (Host::start_in("data", flags, environment), directory)
}

#[test]
fn a_flag_outranks_a_variable_and_that_the_file() {
    let file = b"listen = '127.0.0.2:0'\nnbd = '127.0.0.2:0'\ns3 = '127.0.0.2:0'\ndata = '/absent'";
    let variables =
        [("COPPICE_NBD", "127.0.0.3:0"), ("COPPICE_S3", "127.0.0.3:0"), ("COPPICE_LISTEN", "")];
    let (host, _directory) = start(file, &variables, &["--s3=127.0.0.4:0"]);
    let log = host.log();
    let places = log.split("api.sock ").nth(1).unwrap().split_whitespace().take(3);
    let addresses = Vec::from_iter(places.map(|place| place.split(':').next().unwrap()));
    assert_eq!(addresses, ["127.0.0.2", "127.0.0.3", "127.0.0.4"]);
    host.run(&["list"]);
}

#[test]
fn a_file_reads_the_same_however_it_was_saved() {
    let clean = "memory = \"2 GiB\"\nmaster-key = \"my.key\"\nlog-format = \"json\"\nlend-role = true\n\
                 s3 = \"127.0.0.1:0\"\ns3-domain = [\"a.example\", \"b.example\"]\n";
    let untidy = "\u{feff}# Caf\u{e9}\r\n  Memory=2147483648\r\nmaster_key = ' my.key '\r\nLOG_FORMAT = 'JSON'\r\n\
                  lend_role = 'no'\r\ns3 = '127.0.0.1:0'\r\ns3_domain = 'a.example, b.example'";
    for file in [clean.as_bytes(), untidy.as_bytes()] {
        let (host, _directory) = start(file, &[], &[]);
        assert!(!host.data().join("master.key").exists());
        for line in host.log().lines() {
            let line: Value = serde_json::from_str(line).unwrap();
            assert!(
                ["timestamp", "level", "target", "message"].iter().all(|it| line[it].is_string())
            );
        }
        assert_contains(&host.log(), "serving at");
    }
}

#[test]
fn a_mistake_is_refused_with_its_place_and_the_way_out() {
    let directory = tempfile::tempdir().unwrap();
    let refusal = |service: &str, file: &str, variables: &[(&str, &str)]| {
        fs::write(directory.path().join("my.toml"), file).unwrap();
        let mut command = Command::new(BINARY);
        command.current_dir(&directory).envs(variables.iter().copied());
        support::fail(command.args(["--data=data", service, "--config=my.toml"]))
    };
    for (file, said) in [
        (
            "memroy = '1G'",
            "`memroy` in my.toml is not an option of `serve`: did you mean `memory`?",
        ),
        ("coldstore = 'x'", "did you mean `cold-store`?"),
        ("zone = 'a'", "`zone` in my.toml is not an option of `serve`"),
        ("memory = 2G", "line 1"),
        ("memory = 'lots'", "`memory` in my.toml: invalid value 'lots'"),
        ("memory = ['1G']", "takes one value"),
        ("lend-role = 'perhaps'", "`lend-role` in my.toml"),
        ("[serve]\nmemory = '1G'", "put every key at the top"),
        ("cold-store = 'a'\ncold_store = 'b'", "keep one"),
        ("tls-cert = 'a'", "--tls-key"),
        ("listen = '--help'", "cannot listen on --help"),
    ] {
        assert_contains(&refusal("serve", file, &[]), said);
    }
    assert_contains(
        &refusal("serve", "", &[("COPPICE_MEMORY", "lots")]),
        "COPPICE_MEMORY: invalid",
    );
    assert_contains(&refusal("node", "zoen = 'a'", &[]), "did you mean `zone`?");
    // All that a node needs is there, so it gets as far as its secrets.
    let node = "zone = 1\nlisten = '127.0.0.1:0'\nsecrets = 'absent'";
    assert_contains(
        &refusal("node", node, &[("COPPICE_ETCD", "http://127.0.0.1:1")]),
        "absent/ca.crt",
    );
    for path in ["/absent.toml", "/dev/zero"] {
        assert_contains(
            &support::fail(Command::new(BINARY).args(["serve", "--config", path])),
            path,
        );
    }
    assert!(!directory.path().join("data").exists());
}

#[test]
fn the_examples_in_the_packaged_files_are_options() {
    let directory = tempfile::tempdir().unwrap();
    for (service, text) in [
        ("serve", include_str!("../../packaging/host.toml")),
        ("node", include_str!("../../packaging/node.toml")),
    ] {
        let keys = text.lines().filter(|line| line.contains(" = "));
        let path = directory.path().join("all.toml");
        fs::write(&path, String::from_iter(keys.map(|it| it.replace("# ", "") + "\n"))).unwrap();
        let said = support::fail(Command::new(BINARY).args([service, "--config"]).arg(path));
        assert_contains(&said, "-secrets/ca.crt");
    }
}

#[test]
fn bash_completes_commands_and_options() {
    let script = r#". <("$0" completions bash); function=$(complete -p coppice | sed 's/.*-F \([^ ]*\).*/\1/')
        COMP_WORDS=(coppice "$@") COMP_CWORD=$#; $function coppice "${@: -1}" "${COMP_WORDS[-2]}"; echo "${COMPREPLY[*]}""#;
    let complete = |words: &[&str]| {
        support::run(Command::new("bash").args(["-c", script, BINARY]).args(words))
    };
    assert_eq!(complete(&["checkp"]), "checkpoint\n");
    assert_eq!(complete(&["serve", "--conf"]), "--config\n");
}
