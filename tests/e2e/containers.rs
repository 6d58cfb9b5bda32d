//! Container images from layouts, archives and registries.

mod layers;
mod layout;
mod pulling;
mod registry;
mod sharing;
mod sources;

use crate::support::Host;

/// Builds `layout:v1` with umoci, in three layers, and leaves its files in `bundle/rootfs`.
const BUILD: &str = r#"
umoci init --layout layout; umoci new --image layout:v1
layer() { rm -rf bundle; umoci unpack --image layout:v1 bundle; (cd bundle/rootfs; eval "$1"); umoci repack --image layout:v1 bundle; }
layer 'mkdir -p bin etc/old home/me; cp /bin/busybox bin; for name in sh cat; do ln -s busybox bin/$name; done
       echo one | tee etc/kept etc/gone etc/old/file > etc/changed; chown 1000:1001 home/me; mkfifo etc/fifo'
layer 'rm -r etc/gone etc/old; echo two > etc/changed; head -c 1M /dev/urandom > etc/large; ln etc/large etc/again'
layer 'echo file > etc/old; chmod 4711 etc/kept; setfattr -n user.a -v b etc/kept'
umoci config --image layout:v1 --config.env 'GREETING=a "b" c' --config.env PATH=/bin --config.workingdir /home/me
"#;

fn build(host: &Host) {
    host.shell(BUILD);
}

/// Runs a script in the volume's file system, which must be sound.
#[track_caller]
fn look(host: &Host, volume: &str, script: &str) -> String {
    let mounted = crate::roots::mount(host, volume);
    host.shell(&format!("cd {}; export LC_ALL=C; {script}", mounted.path().display()))
}

/// The volume holds just what umoci unpacks.
#[track_caller]
fn assert_built(host: &Host, volume: &str) {
    let list = "find bin etc home | sort | xargs stat -c %N,%f,%u,%g,%h; sha256sum bin/busybox etc/[a-ek-z]*
                getfattr -d etc/kept";
    let expected = host.shell(&format!("cd bundle/rootfs; export LC_ALL=C; {list}"));
    assert_eq!(look(host, volume, list), expected);
}
