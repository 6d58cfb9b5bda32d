//! `coppice limit`. Doc comments on options are help text.

use clap::Args;
use coppice_client::Client;

use crate::api::{Limits, LimitsRequest, VolumeName};
use crate::cli::output::Output;
use crate::cli::report::table;
use crate::cli::{CliError, size};

#[derive(Args)]
#[command(
    after_help = "A limit that is not named stays as it is. `default` takes a limit on space \
    or rate away, as `none` does, and resets a count."
)]
pub struct LimitOptions {
    #[arg(value_name = "VOL")]
    volume: VolumeName,
    /// What they and their checkpoints may hold; what they share counts once [default: none]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    space: Option<Setting>,
    /// How many branches tokens may make [default: 256]
    #[arg(long, value_name = "N", value_parser = parse_count)]
    branches: Option<Setting>,
    /// With this many checkpoints, tokens can make no more [default: 4096]
    #[arg(long, value_name = "N", value_parser = parse_count)]
    checkpoints: Option<Setting>,
    /// How many connections their tokens may have to one host [default: 256]
    #[arg(long, value_name = "N", value_parser = parse_count)]
    connections: Option<Setting>,
    /// Operations on data a second, and as many requests to the API [default: none]
    #[arg(long, value_name = "N", value_parser = parse_rate)]
    ops: Option<Setting>,
    /// Bytes read and written a second [default: none]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    bandwidth: Option<Setting>,
}

/// `None` is the default.
#[derive(Clone, Copy)]
struct Setting(Option<u64>);

fn is_word(text: &str, words: &[&str]) -> bool {
    words.iter().any(|word| text.trim().eq_ignore_ascii_case(word))
}

fn parse_size(text: &str) -> Result<Setting, size::SizeError> {
    let is_given = !is_word(text, &["default", "none"]);
    is_given.then(|| size::parse(text.trim().trim_end_matches("/s"))).transpose().map(Setting)
}

fn parse_count(text: &str) -> Result<Setting, &'static str> {
    let count = (!is_word(text, &["default"])).then(|| text.trim().parse()).transpose();
    count.map(Setting).map_err(|_| "write a whole number, or `default`")
}

fn parse_rate(text: &str) -> Result<Setting, &'static str> {
    if is_word(text, &["none"]) { Ok(Setting(None)) } else { parse_count(text) }
}

pub async fn run(
    options: LimitOptions,
    client: &mut Client,
    output: &mut Output,
) -> Result<(), CliError> {
    let LimitOptions { volume, space, branches, checkpoints, connections, ops, bandwidth } =
        options;
    let [space_bytes, branches, checkpoints, connections, ops_per_second, bytes_per_second] =
        [space, branches, checkpoints, connections, ops, bandwidth].map(|it| it.map(|it| it.0));
    let request = LimitsRequest {
        space_bytes,
        branches,
        checkpoints,
        connections,
        ops_per_second,
        bytes_per_second,
    };
    let limits = if request == LimitsRequest::default() {
        client.limits(&volume).await?
    } else {
        client.set_limits(&volume, request).await?
    };
    output.show(&limits, table(&rows(&limits).map(|(name, value)| [format!("{name}:"), value])))
}

pub fn rows(limits: &Limits) -> [(&'static str, String); 6] {
    let or_none = |text: Option<String>| text.unwrap_or_else(|| "no limit".to_owned());
    let space = limits.used.space_bytes.zip(limits.space_bytes);
    let bandwidth = limits.bytes_per_second.map(|rate| format!("{} a second", size::show(rate)));
    [
        ("space", or_none(space.map(|(used, most)| [used, most].map(size::show).join(" of ")))),
        ("branches", format!("{} of {}", limits.used.branches, limits.branches)),
        ("checkpoints", format!("{} of {}", limits.used.checkpoints, limits.checkpoints)),
        ("connections", format!("at most {}", limits.connections)),
        ("ops", or_none(limits.ops_per_second.map(|rate| format!("{rate} a second")))),
        ("bandwidth", or_none(bandwidth)),
    ]
}
