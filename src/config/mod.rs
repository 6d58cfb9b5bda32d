//! The options of `serve` and `node`, from flags, then the environment, then a file.
//!
//! Only the flags are declared. The other two forms are turned into flags, so that all three pass
//! the same checks.

mod file;

use std::env;
use std::ffi::OsString;
use std::path::PathBuf;

use clap::builder::BoolishValueParser;
use clap::parser::ValueSource;
use clap::{Arg, ArgAction, Command, value_parser};

const SERVICES: [&str; 2] = ["serve", "node"];
const CONFIG: &str = "config";

pub const HELP: &str = "Each option is also a key of the --config file, and a variable: \
    --log-format is log-format there, and COPPICE_LOG_FORMAT. A flag outranks a variable, and that the file.";

#[derive(Debug, thiserror::Error)]
pub enum ConfigError {
    #[error("cannot read the configuration {0}: {1}")]
    Read(PathBuf, std::io::Error),
    #[error("{0} is not TOML, where text needs quotes, as in memory = \"2G\": {1}")]
    Syntax(PathBuf, Box<toml::de::Error>),
    #[error("{origin} is not an option of `{service}`: did you mean `{nearest}`?")]
    Unknown { origin: String, service: String, nearest: String },
    #[error("{0} is a section, but the file has none: put every key at the top")]
    Section(String),
    #[error("{0} repeats an option in another spelling: keep one")]
    Repeated(String),
    #[error("{0} takes one value: write it as text in quotes, a number, true or false")]
    Shape(String),
    #[error("{0}: {1}")]
    Value(String, String),
}

/// An option's values, and for people, where they were found.
struct Setting {
    origin: String,
    values: Vec<OsString>,
}

pub fn argument() -> Arg {
    let config = Arg::new(CONFIG).long(CONFIG).value_name("FILE");
    config.value_parser(value_parser!(PathBuf)).help("Read options from this TOML file")
}

/// `typed`, and for a service the flags that its environment and its file stand for.
pub fn expand(
    grammar: fn() -> Command,
    mut typed: Vec<OsString>,
) -> Result<Vec<OsString>, ConfigError> {
    // Clients are spared a second parse.
    if !typed.iter().any(|word| SERVICES.iter().any(|service| word == service)) {
        return Ok(typed);
    }
    let mut grammar = grammar().ignore_errors(true);
    let matches = grammar.try_get_matches_from_mut(&typed).unwrap_or_default();
    let Some((service, given)) = matches.subcommand().filter(|(name, _)| SERVICES.contains(name))
    else {
        return Ok(typed);
    };
    let all = grammar.find_subcommand(service).into_iter().flat_map(Command::get_arguments);
    let options = Vec::from_iter(all.filter(|it| !["", "help", CONFIG].contains(&name(it))));
    let path =
        given.get_one::<PathBuf>(CONFIG).cloned().or_else(|| variable(CONFIG).1.map(Into::into));
    let filed = path.map(|path| file::read(&path, service, &options)).transpose()?;
    let mut filed = filed.unwrap_or_default();
    for option in options {
        // Checked even when it is outranked, so that a mistake does not lie in wait.
        let filed = filed.remove(name(option)).map(|setting| flags(option, setting)).transpose()?;
        if given.value_source(option.get_id().as_str()) != Some(ValueSource::CommandLine) {
            let set = from_environment(option).map(|setting| flags(option, setting)).transpose()?;
            typed.extend(set.or(filed).unwrap_or_default());
        }
    }
    Ok(typed)
}

fn name(option: &Arg) -> &str {
    option.get_long().unwrap_or_default()
}

fn is_list(option: &Arg) -> bool {
    matches!(option.get_action(), ArgAction::Append)
}

/// Its name and value. An empty one counts as unset.
fn variable(option: &str) -> (String, Option<OsString>) {
    let name = format!("COPPICE_{}", option.to_uppercase().replace('-', "_"));
    let value = env::var_os(&name).filter(|value| !value.is_empty());
    (name, value)
}

fn from_environment(option: &Arg) -> Option<Setting> {
    let (origin, value) = variable(name(option));
    Some(Setting { origin, values: vec![value?] })
}

fn flags(option: &Arg, Setting { origin, values }: Setting) -> Result<Vec<OsString>, ConfigError> {
    let is_switch = !option.get_action().takes_values();
    let parser = if is_switch {
        BoolishValueParser::new().into()
    } else {
        option.get_value_parser().clone()
    };
    let alone = Arg::new("value").long(name(option).to_owned()).value_parser(parser);
    let alone = alone.ignore_case(option.is_ignore_case_set());
    let mut checker = Command::new("").no_binary_name(true).disable_help_flag(true).arg(alone);
    let mut flags = Vec::new();
    for value in values.into_iter().flat_map(|value| split(option, value)) {
        let mut flag = OsString::from(format!("--{}=", name(option)));
        flag.push(value);
        let checked = checker.try_get_matches_from_mut([&flag]).map_err(|error| {
            let cause = error.to_string();
            ConfigError::Value(origin.clone(), cause.trim_start_matches("error: ").trim().into())
        })?;
        if !is_switch {
            flags.push(flag);
        } else if checked.get_one("value") == Some(&true) {
            flags.push(format!("--{}", name(option)).into());
        }
    }
    Ok(flags)
}

fn split(option: &Arg, value: OsString) -> Vec<OsString> {
    match value.to_str().filter(|_| is_list(option)) {
        Some(list) => {
            list.split(',').map(str::trim).filter(|it| !it.is_empty()).map(Into::into).collect()
        }
        None => vec![value],
    }
}
