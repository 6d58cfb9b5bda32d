//! The `WWW-Authenticate` header.

use std::collections::BTreeMap;

pub struct Challenge {
    /// In lowercase, as are the parameters' names.
    pub scheme: String,
    pub parameters: BTreeMap<String, String>,
}

/// One header may hold several.
pub fn parse(header: &str) -> Vec<Challenge> {
    let mut challenges: Vec<Challenge> = Vec::new();
    for item in items(header) {
        let (before, value) = item.split_once('=').map_or((&*item, None), |(a, b)| (a, Some(b)));
        let mut words: Vec<String> = before.split_whitespace().map(str::to_lowercase).collect();
        let parameter = value.and_then(|value| Some((words.pop()?, value.trim().to_owned())));
        let new = words.pop().map(|scheme| Challenge { scheme, parameters: BTreeMap::new() });
        challenges.extend(new);
        if let Some(challenge) = challenges.last_mut() {
            challenge.parameters.extend(parameter);
        }
    }
    challenges
}

/// What stands between the commas that are not quoted, without its quotes.
fn items(header: &str) -> Vec<String> {
    let (mut items, mut item, mut is_quoted) = (Vec::new(), String::new(), false);
    let mut characters = header.chars();
    while let Some(character) = characters.next() {
        match character {
            '"' => is_quoted = !is_quoted,
            '\\' if is_quoted => item.extend(characters.next()),
            ',' if !is_quoted => items.push(std::mem::take(&mut item)),
            other => item.push(other),
        }
    }
    items.push(item);
    items
}

#[cfg(test)]
mod tests {
    #[test]
    fn commas_and_signs_in_quotes_are_text() {
        let header = r#"Negotiate, BEARER Realm="http://a/b?c=d", scope="x:pull,push",q="\"", Basic realm=r"#;
        let [first, bearer, basic] = &super::parse(header)[..] else { panic!("not three") };
        assert_eq!(
            [&first.scheme, &bearer.scheme, &basic.scheme],
            ["negotiate", "bearer", "basic"]
        );
        let values = Vec::from_iter(bearer.parameters.values());
        assert_eq!(values, ["\"", "http://a/b?c=d", "x:pull,push"]);
    }
}
