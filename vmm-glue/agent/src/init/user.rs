//! Who a command runs as, by the root's own /etc/passwd and /etc/group.

use std::fs;
use std::io;

pub struct User {
    pub id: u32,
    pub group: u32,
    pub more_groups: Vec<u32>,
    pub home: String,
}

impl User {
    /// `wanted` is empty, `USER` or `USER:GROUP`. A number needs no entry.
    pub fn find(wanted: &str) -> io::Result<Self> {
        if wanted.is_empty() || wanted == "root" {
            return Ok(Self { id: 0, group: 0, more_groups: Vec::new(), home: "/root".into() });
        }
        let (user, group) = wanted.split_once(':').unwrap_or((wanted, ""));
        let (users, groups) = (table("/etc/passwd"), table("/etc/group"));
        let (id, entry) = look_up(&users, user).ok_or_else(|| unknown("user", user))?;
        let field = |index: usize| entry.and_then(|entry| entry.get(index));
        let home = field(5).cloned().unwrap_or_else(|| "/".into());
        if !group.is_empty() {
            let (group, _) = look_up(&groups, group).ok_or_else(|| unknown("group", group))?;
            return Ok(Self { id, group, more_groups: Vec::new(), home });
        }
        let is_member = |members: &String| {
            field(0).is_some_and(|name| members.split(',').any(|member| member == name))
        };
        let joined = groups.iter().filter(|entry| entry.get(3).is_some_and(is_member));
        let group = field(3).and_then(|group| group.parse().ok()).unwrap_or(0);
        Ok(Self { id, group, more_groups: joined.filter_map(|it| id_of(it)).collect(), home })
    }
}

/// A root need not have these files.
fn table(path: &str) -> Vec<Vec<String>> {
    let bytes = fs::read(path).unwrap_or_default();
    let fields = |line: &str| line.split(':').map(String::from).collect();
    String::from_utf8_lossy(&bytes).lines().map(fields).collect()
}

fn id_of(entry: &[String]) -> Option<u32> {
    entry.get(2)?.parse().ok()
}

fn look_up<'a>(table: &'a [Vec<String>], key: &str) -> Option<(u32, Option<&'a Vec<String>>)> {
    if let Ok(id) = key.parse() {
        return Some((id, table.iter().find(|entry| id_of(entry) == Some(id))));
    }
    let entry = table.iter().find(|entry| entry.first().is_some_and(|name| name == key))?;
    Some((id_of(entry)?, Some(entry)))
}

fn unknown(what: &str, name: &str) -> io::Error {
    io::Error::other(format!("the sandbox has no {what} {name}: name another with --user"))
}
