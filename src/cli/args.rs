//! The command line's grammar. Doc comments here are the help text.

use std::path::PathBuf;

use clap::{Args, Parser, Subcommand};

use super::size;
use crate::api::{Label, Reference, VolumeName};
use crate::cluster::{ClusterCommand, NodeOptions};
use crate::host::ServeOptions;

/// Copy-on-write storage for agent sandboxes
#[derive(Parser)]
#[command(name = "coppice", version)]
#[command(after_help = "VOL is a volume, VOL@LABEL a checkpoint, and REF either.\n\
    For a host on TCP, set COPPICE_URL and COPPICE_TOKEN, and COPPICE_CA for a private authority.")]
pub struct Arguments {
    /// The host's directory [default: $COPPICE_DATA, or $XDG_DATA_HOME/coppice]
    #[arg(long, global = true, value_name = "DIR")]
    pub data: Option<PathBuf>,
    /// Print one JSON value
    #[arg(long, global = true)]
    pub json: bool,
    /// Make a change safe to repeat: for an hour, this key gives the first result and no second effect
    #[arg(long, global = true, value_name = "KEY")]
    pub idempotency_key: Option<String>,
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    /// Run a host in the foreground
    Serve(Box<ServeOptions>),
    /// Run a cluster's storage node in the foreground
    Node(Box<NodeOptions>),
    /// Set up a cluster
    #[command(subcommand)]
    Cluster(ClusterCommand),
    /// Show and rotate the master key
    #[command(subcommand)]
    Key(crate::keys::KeyCommand),
    /// Mount a file volume or its checkpoint on a directory
    Mount(crate::mount::MountOptions),
    /// Make all of a mount's changes durable, and unmount it
    Unmount(crate::mount::UnmountOptions),
    /// Print the OpenAPI document of the HTTP API
    Openapi,
    /// Print the completions for a shell
    Completions { shell: clap_complete::Shell },
    /// Serve a mount of a sandbox; the host runs this
    #[command(hide = true)]
    ServeGuestMount(crate::mount::GuestOptions),
    #[command(flatten)]
    Client(ClientCommand),
}

#[derive(Subcommand)]
pub enum ClientCommand {
    /// Make a volume: a thin disk, a file system, or a view of your own bucket
    #[command(group = clap::ArgGroup::new("kind").required(true))]
    Create {
        #[arg(value_name = "VOL")]
        name: VolumeName,
        /// A block volume of this size, such as 512M, 10GiB or 1.5T, in powers of 1024
        #[arg(long, value_parser = size::parse_sectors, group = "kind")]
        size: Option<u64>,
        /// A file volume, to mount
        #[arg(long, group = "kind")]
        files: bool,
        /// Store it and its branches only in these zones of a cluster, at least three
        #[arg(long, value_name = "ZONE,...", value_delimiter = ',')]
        zones: Option<Vec<String>>,
        #[command(flatten)]
        link: crate::bucket::LinkOptions,
    },
    /// Make a volume from a raw disk image, or an ext4 root disk from a directory, tar file or
    /// container image
    Import(super::import::ImportOptions),
    /// Write a sparse raw image
    Export {
        #[arg(value_name = "REF")]
        reference: Reference,
        file: PathBuf,
    },
    /// Name a volume's present state, with every write that has completed
    Checkpoint {
        #[arg(value_name = "VOL")]
        volume: VolumeName,
        label: Label,
    },
    /// Make a new volume from a checkpoint, or from a volume as it is now
    Branch {
        #[arg(value_name = "REF")]
        from: Reference,
        #[arg(value_name = "NEW")]
        name: VolumeName,
    },
    /// Roll a volume back, keeping the state that it leaves as a checkpoint
    Restore {
        #[arg(value_name = "VOL@LABEL")]
        checkpoint: Reference,
    },
    /// Delete a volume or a checkpoint; its branches live on
    Delete {
        #[arg(value_name = "REF")]
        reference: Reference,
        /// Delete the volume's checkpoints too
        #[arg(long)]
        with_checkpoints: bool,
        /// Lose the writes that its bucket does not have yet
        #[arg(long)]
        discard_pending: bool,
    },
    /// Grow a volume
    Resize {
        #[arg(value_name = "VOL")]
        volume: VolumeName,
        #[arg(value_parser = size::parse_sectors)]
        size: u64,
    },
    /// List volumes and checkpoints
    List,
    /// Show a volume or checkpoint, with its own and shared space
    Info {
        #[arg(value_name = "REF")]
        reference: Reference,
    },
    /// Show what was branched from what
    Tree,
    /// List the byte ranges or paths that changed between two states
    Diff {
        #[arg(value_name = "REF")]
        from: Reference,
        #[arg(value_name = "REF")]
        to: Reference,
    },
    /// Serve a volume or checkpoint on a Unix socket or as a file, until it is detached
    Attach {
        #[arg(value_name = "REF")]
        reference: Reference,
        #[command(flatten)]
        socket: AttachSocket,
        /// Refuse writes; a checkpoint always does
        #[arg(long)]
        read_only: bool,
        /// A guest will boot from it: fetch what the last boot read, and record this one
        #[arg(long)]
        boot: bool,
        /// Print only this VMM's drive configuration
        #[arg(long)]
        vmm: Option<super::drives::Vmm>,
    },
    /// End the attachments of a volume or checkpoint
    Detach {
        #[arg(value_name = "REF")]
        reference: Reference,
        /// End only the attachment at this socket or file
        #[arg(long, visible_alias = "file", value_name = "PATH")]
        socket: Option<PathBuf>,
    },
    #[command(flatten)]
    Bucket(crate::bucket::Command),
    /// Run microVM sandboxes on volumes
    #[command(subcommand)]
    Vm(crate::vm::Command),
    /// Show or set the limits that a volume shares with the branches that tokens make of it
    Limit(crate::limits::LimitOptions),
    /// Manage the tokens that TCP clients need
    #[command(subcommand)]
    Token(crate::access::TokenCommand),
    /// Give unused space back now
    Gc,
    /// Verify every checksum and refcount; exit 0 only if all hold
    Fsck,
    /// Show hosts, nodes, zones, space, and segments that are short of replicas
    Status,
    /// Move every replica off a storage node, so that it can be stopped for good
    Drain {
        /// Its id or address, as `status` shows them
        node: String,
        /// Put the node back in use
        #[arg(long)]
        undo: bool,
    },
}

#[derive(Args)]
#[group(required = true, multiple = false)]
pub struct AttachSocket {
    /// Serve NBD, as the socket's default export
    #[arg(long, value_name = "SOCKET")]
    pub nbd: Option<PathBuf>,
    /// Serve a virtio-blk device over vhost-user
    #[arg(long, value_name = "SOCKET")]
    pub vhost_user: Option<PathBuf>,
    /// Show it as one file, for a VMM or loop device that wants a path
    #[arg(long, value_name = "PATH")]
    pub file: Option<PathBuf>,
}
