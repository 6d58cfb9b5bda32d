//! What agents run, from packages that are made here.

use crate::support::{Host, assert_contains};

#[test]
fn git_clones_packs_and_checks() {
    let host = Host::start();
    let _mount = host.mounted(["a"]);
    host.shell(&format!(
        "export GIT_CONFIG_GLOBAL=/dev/null; git() {{ command git -c user.name=test -c user.email=test@example.com \"$@\"; }}
         cp -r {}/storage origin; git -C origin init -q; git -C origin add .; git -C origin commit -qm first
         git clone -q --no-local origin a/clone; cd a/clone
         git rm -qr log; git commit -qm second; git gc -q; git checkout -q HEAD~; git fsck --strict
         test -z \"$(git status --porcelain)\"; diff -r -x .git . ../../origin",
        env!("CARGO_MANIFEST_DIR")
    ));
}

#[test]
fn npm_pip_and_cargo_install_and_build() {
    let host = Host::start();
    let _mount = host.mounted(["a"]);
    let said = host.shell(
        r#"cd a; mkdir tool app; export npm_config_cache=$PWD/cache npm_config_offline=true npm_config_update_notifier=false
           echo '{"name": "tool", "version": "1.0.0", "bin": "run.js"}' >tool/package.json
           printf '#!/usr/bin/env node\nconsole.log("from npm")' >tool/run.js
           cd app; npm pack ../tool; echo '{}' >package.json
           npm install --no-audit --package-lock-only ./tool-1.0.0.tgz; npm ci --no-audit; node_modules/.bin/tool; cd ..

           mkdir -p wheel/tool-1.dist-info; cd wheel; echo 'print("from pip")' >tool.py; touch tool-1.dist-info/RECORD
           printf 'Metadata-Version: 2.1\nName: tool\nVersion: 1\n' >tool-1.dist-info/METADATA
           printf 'Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n' >tool-1.dist-info/WHEEL
           python3 -m zipfile -c ../tool-1-py3-none-any.whl *; cd ..
           python3 -m venv venv; venv/bin/pip install -q --disable-pip-version-check --no-index *.whl; venv/bin/python -m tool

           cargo new -q --vcs none hello; cd hello; cargo run -q --offline --target-dir target"#,
    );
    for part in ["from npm", "from pip", "Hello, world!"] {
        assert_contains(&said, part);
    }
}

#[test]
fn sqlite_takes_concurrent_writers() {
    let host = Host::start();
    let write = |mode: &str, mounts: &str| {
        host.shell(&format!(
            "sqlite3 a/{mode}.db 'pragma journal_mode={mode}; create table t(x)' >/dev/null
             for mount in {mounts}; do
                 (echo .timeout 100000; for _ in $(seq 100); do echo 'insert into t values (randomblob(3000));'; done) |
                     sqlite3 -bail $mount/{mode}.db & writers+=($!)
             done
             for writer in ${{writers[@]}}; do wait $writer; done
             sqlite3 a/{mode}.db 'pragma integrity_check; select count(*) from t'"
        ))
    };
    let _first = host.mounted(["a"]);
    assert_eq!(write("wal", "a a a"), "ok\n300\n");
    let _second = host.mount("vol", "b", &[]);
    assert_eq!(write("delete", "a b b"), "ok\n300\n");
}
