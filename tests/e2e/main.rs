//! Tests of the real binary, with real clients. Some mount file systems, so run them as root.

#![allow(clippy::unwrap_used, clippy::expect_used, reason = "a failure here is a failed test")]

#[path = "../support/mod.rs"]
mod support;

mod api;
mod attachments;
mod boots;
mod buckets;
mod cluster;
mod configuration;
mod containers;
mod drives;
mod file_attachments;
mod images;
mod keys;
mod monitoring;
mod mounts;
mod nbd_clients;
mod package;
mod power_cut;
mod roots;
mod s3;
mod samples;
mod serve;
mod soak;
mod space;
mod tcp;
mod tcp_api;
mod tcp_nbd;
mod tcp_nbd_faults;
mod tenants;
mod tokens;
mod vhost_user;
mod vm_disks;
mod vm_exec;
mod vm_kills;
mod vm_life;
mod vm_mounts;
mod vm_pause;
mod vm_power_cut;
mod vm_terminal;
mod volumes;
mod zones;
