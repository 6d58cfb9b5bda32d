//! The Debian package, installed by dpkg under a root of its own.

use std::os::unix::net::UnixDatagram;
use std::process::Command;

use coppice_testbed::Process;
use rustix::process::{Pid, Signal, kill_process};

use crate::support::{BINARY, PATIENCE, assert_contains, run};

#[test]
fn the_package_runs_a_host_as_its_unit_says_and_a_purge_keeps_data_and_keys() {
    let scratch = tempfile::Builder::new().prefix("coppice-").tempdir().unwrap();
    let root = scratch.path().join("root");
    let shell = |script: &str| {
        let prelude = "PATH=$PATH:/usr/sbin:/sbin
            apply() { dpkg --root=$PWD/root --log=log --force-depends --force-script-chrootless \"$@\"; }";
        let mut bash = Command::new("bash");
        bash.current_dir(&scratch).env("COPPICE", BINARY).env("SOURCE", env!("CARGO_MANIFEST_DIR"));
        run(bash.args(["-euxo", "pipefail", "-c", &format!("{prelude}\n{script}")]))
    };
    let control = shell(
        r#"package=$(DPKG_DEB_COMPRESSOR_TYPE=none "$SOURCE/scripts/deb" "$COPPICE" out)
           mkdir -p root/var/lib/dpkg; apply --install "$package" >&2; dpkg-deb --field "$package"
           grep -q ^coppice-node: root/etc/passwd; grep -q '^kvm:.*coppice' root/etc/group
           bash -c '. root/usr/share/bash-completion/completions/coppice; complete -p coppice' >&2
           cmp root/usr/share/doc/coppice/copyright "$SOURCE/LICENSE"
           mkdir units; for unit in root/usr/lib/systemd/system/*; do
               sed "s,=/usr/bin/,=$PWD/root/usr/bin/," $unit >units/${unit##*/}
           done
           complaints=$(systemd-analyze verify --man=no units/* 2>&1); ! grep coppice <<<"$complaints""#,
    );
    assert_contains(&control, &format!("Version: {}\n", env!("CARGO_PKG_VERSION")));
    assert_contains(&control, "libc6 (>= ");

    let manager = UnixDatagram::bind(scratch.path().join("notify")).unwrap();
    manager.set_read_timeout(Some(PATIENCE)).unwrap();
    let next_notice = || {
        let mut notice = [0; 64];
        let length = manager.recv(&mut notice).unwrap();
        String::from_utf8_lossy(&notice[..length]).into_owned()
    };
    let start = shell("sed -n 's,^ExecStart=,,p' root/usr/lib/systemd/system/coppice-host.service");
    let mut words = start.split_whitespace().map(|word| match word.strip_prefix('/') {
        Some(path) => root.join(path),
        None => word.into(),
    });
    let mut command = Command::new(words.next().unwrap());
    command.args(words).env("NOTIFY_SOCKET", scratch.path().join("notify"));
    command.env("COPPICE_DATA", root.join("var/lib/coppice"));
    let host = Process::spawn(command, scratch.path().join("host.log")).unwrap();
    assert_eq!(next_notice(), "READY=1\n");
    shell("root/usr/bin/coppice --data root/var/lib/coppice create disk --size 1M");
    kill_process(Pid::from_raw(host.pid() as i32).unwrap(), Signal::TERM).unwrap();
    assert_eq!(next_notice(), "STOPPING=1\n");
    drop(host);

    shell(
        "root/usr/bin/coppice cluster init --secrets root/etc/coppice/host-secrets
         echo '# Mine.' >>root/etc/coppice/host.toml
         apply --install out/*.deb; apply --remove coppice; grep -q Mine root/etc/coppice/host.toml
         apply --purge coppice; test ! -e root/usr/bin/coppice; test ! -e root/etc/coppice/host.toml
         test -s root/var/lib/coppice/master.key; test -s root/etc/coppice/host-secrets/master.key",
    );
}
