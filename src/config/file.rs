//! The configuration file: a key for each option.

use std::any::TypeId;
use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use clap::Arg;
use toml::{Table, Value};

use super::{ConfigError, Setting, is_list, name};

const FILE_BYTES_MAX: u64 = 1 << 20;

/// By the name of the option.
pub(super) fn read(
    path: &Path,
    service: &str,
    options: &[&Arg],
) -> Result<BTreeMap<String, Setting>, ConfigError> {
    let text = read_text(path).map_err(|error| ConfigError::Read(path.into(), error))?;
    let table: Table = text.parse().map_err(|it| ConfigError::Syntax(path.into(), Box::new(it)))?;
    let mut settings = BTreeMap::new();
    for (key, value) in table {
        let origin = format!("`{key}` in {}", path.display());
        if value.is_table() {
            return Err(ConfigError::Section(origin));
        }
        let key = key.to_lowercase().replace('_', "-");
        let Some(option) = options.iter().find(|option| name(option) == key) else {
            let likeness = |known: &&str| (strsim::jaro_winkler(known, &key) * 1e6) as u32;
            let nearest = options.iter().map(|option| name(option)).max_by_key(likeness);
            let (service, nearest) = (service.into(), nearest.unwrap_or_default().into());
            return Err(ConfigError::Unknown { origin, service, nearest });
        };
        let values = match value {
            Value::Array(values) if is_list(option) => values,
            one => vec![one],
        };
        let values = values.into_iter().map(|value| as_typed(option, value, path)).collect();
        let Some(values) = values else { return Err(ConfigError::Shape(origin)) };
        if let Some(earlier) = settings.insert(key, Setting { origin, values }) {
            return Err(ConfigError::Repeated(earlier.origin));
        }
    }
    Ok(settings)
}

fn read_text(path: &Path) -> io::Result<String> {
    let (mut file, mut bytes) = (File::open(path)?.take(FILE_BYTES_MAX), Vec::new());
    file.read_to_end(&mut bytes)?;
    if file.limit() == 0 {
        return Err(io::Error::other("it is not under 1 MiB: name the right file"));
    }
    String::from_utf8(bytes).map_err(|_| io::Error::other("TOML is UTF-8: save it as that"))
}

/// A relative path starts at the file's directory, wherever the service runs.
fn as_typed(option: &Arg, value: Value, file: &Path) -> Option<OsString> {
    let text = match value {
        Value::String(text) => text.trim().to_owned(),
        Value::Integer(number) => number.to_string(),
        Value::Float(number) => number.to_string(),
        Value::Boolean(is_on) => is_on.to_string(),
        Value::Datetime(_) | Value::Array(_) | Value::Table(_) => return None,
    };
    if text.is_empty() || option.get_value_parser().type_id() != TypeId::of::<PathBuf>() {
        return Some(text.into());
    }
    let path = match text.strip_prefix("~/").zip(std::env::home_dir()) {
        Some((rest, home)) => home.join(rest),
        None => file.parent()?.join(text),
    };
    Some(path.into())
}
