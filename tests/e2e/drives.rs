//! The drive configurations that `attach` prints.

use std::fs;

use coppice_testbed::Process;
use serde_json::{Value, json};

use crate::file_attachments::Attached;
use crate::support::{GIB, Host, LoopMount, assert_contains};

/// A guest that copies its command line to its disk, syncs that, and waits.
const MAKE_GUEST: &str = r#"
kernel=$(ls /boot/vmlinuz-*cloud* | sort -V | tail -1); ln -s $kernel kernel
mkdir -p guest/{bin,dev,proc}; cd guest; cp /bin/busybox bin
modules=$(modprobe -aD -S ${kernel#*vmlinuz-} virtio_pci virtio_blk | awk '$1 == "insmod" && !seen[$2]++ { print $2 }')
for module in $modules; do cp --parents $module .; done
cat > init <<INIT
#!/bin/busybox sh
/bin/busybox --install -s /bin; mount -t proc proc /proc; mount -t devtmpfs dev /dev
for module in $(echo $modules); do insmod \$module; done
dd if=/proc/cmdline of=/dev/vda conv=fsync && echo synced; echo finished; sleep 600
INIT
chmod +x init; find . | busybox cpio -o -H newc > ../initramfs
"#;

#[test]
fn a_qemu_guests_flush_outlasts_a_power_cut_on_every_kind_of_attachment() {
    let power = LoopMount::ext4(GIB);
    let mut host = Attached(Host::start_at(power.path().join("data"), &[]));
    host.shell(MAKE_GUEST);
    for kind in ["file", "nbd", "vhost-user"] {
        host.run(&["create", kind, "--size", "1M"]);
        let path = format!("{kind}, it's: a=b.img");
        let drive = host.run(&["attach", kind, &format!("--{kind}"), &path, "--vmm", "qemu"]);
        let mut qemu = host.tool("bash");
        qemu.arg("-c").arg(format!(
            "exec qemu-system-x86_64 -nodefaults -no-reboot -display none -serial stdio -m 256M \
             -machine microvm,pcie=on,rtc=on,memory-backend=ram -kernel kernel -initrd initramfs \
             -object memory-backend-memfd,id=ram,size=256M,share=on -append 'through={kind} \
             console=ttyS0 quiet panic=-1 no_timer_check tsc_early_khz=2000000 tsc=reliable' {drive}"
        ));
        let mut qemu = Process::spawn(qemu, host.path("qemu.log")).unwrap();
        qemu.wait_until(|console| console.contains("finished")).unwrap();
        power.cut_power();
        host.kill();
        drop(qemu);
        power.remount();
        host.restart();
        assert_contains(&fs::read_to_string(host.path("qemu.log")).unwrap(), "synced");
        assert!(host.contents(kind).starts_with(format!("through={kind}").as_bytes()), "{kind}");
    }
}

#[test]
fn firecracker_and_cloud_hypervisor_get_the_fields_that_they_take() {
    let host = Attached(Host::start());
    host.run(&["create", "my-disk", "--size", "1M"]);
    let drives = |option, name| {
        host.json(&["attach", "my-disk", "--read-only", option, name])["drives"].clone()
    };
    let (file, socket) = (host.path("a,b.img"), host.path("socket"));
    let common =
        json!({"drive_id": "disk_my_disk", "is_root_device": true, "cache_type": "Writeback"});

    let (printed, mut expected) = (drives("--file", "a,b.img"), common.clone());
    (expected["path_on_host"], expected["is_read_only"]) = (json!(file), json!(true));
    assert_eq!(printed["firecracker"], expected);
    let disk = format!("path=\"{}\",image_type=raw,readonly=on", file.display());
    assert_eq!(printed["cloud_hypervisor"], json!(["--disk", disk]));

    let (printed, mut expected) = (drives("--vhost-user", "socket"), common);
    expected["socket"] = json!(socket);
    assert_eq!(printed["firecracker"], expected);
    let disk = format!("vhost_user=on,socket={}", socket.display());
    assert_eq!(printed["cloud_hypervisor"], json!(["--disk", disk]));
    let again = ["attach", "my-disk", "--read-only", "--vhost-user", "socket"];
    assert_contains(&host.run(&again), &format!("Firecracker: {expected}"));
    let alone = host.run(&[&again[..], &["--vmm", "firecracker"]].concat());
    assert_eq!(serde_json::from_str::<Value>(&alone).unwrap(), expected);

    let refusal = host.fail(&["attach", "my-disk", "--nbd", "nbd", "--vmm", "firecracker"]);
    assert_contains(&refusal, "give --file or --vhost-user");
    assert!(!host.path("nbd").exists());
}
