//! The XML of requests and replies.

use std::borrow::Cow;
use std::fmt::{Display, Write};

use s3s::xml::{Deserialize, Deserializer, Serialize, Serializer};
use s3s::{Body, S3Error};

use crate::error::malformed_xml;
use crate::text::Headers;
use crate::{Response, Result};

/// The id and name of whoever owns every bucket and object.
pub const OWNER: &str = "coppice";
const DECLARATION: &str = r#"<?xml version="1.0" encoding="UTF-8"?>"#;
const CDATA: &str = "<![CDATA[";
const NAMESPACE: &str = r#" xmlns="http://s3.amazonaws.com/doc/2006-03-01/""#;

/// Spells CDATA as plain text. s3s would drop it, and a rule's prefix would then cover every key.
fn without_cdata(bytes: &[u8]) -> Result<Cow<'_, [u8]>> {
    if memchr::memmem::find(bytes, CDATA.as_bytes()).is_none() {
        return Ok(bytes.into());
    }
    let mut rest = str::from_utf8(bytes).map_err(|_| malformed_xml("the XML is not UTF-8"))?;
    let mut plain = Xml { text: String::new(), root: "" };
    while let Some(index) = rest.find('<') {
        let (before, markup) = rest.split_at(index);
        plain.text.push_str(before);
        let enclosed = [(CDATA, "]]>"), ("<!--", "-->"), ("<?", "?>")]
            .into_iter()
            .find_map(|(start, end)| Some((start, markup.strip_prefix(start)?.split_once(end))));
        rest = match enclosed {
            Some((start, None)) => return Err(malformed_xml(format!("{start} has no end"))),
            Some((start, Some((inside, after)))) => {
                plain.content(if start == CDATA { inside } else { "" });
                after
            }
            None => {
                plain.text.push('<');
                &markup[1..]
            }
        };
    }
    Ok((plain.text + rest).into_bytes().into())
}

pub fn parse<T: for<'xml> Deserialize<'xml>>(bytes: &[u8]) -> Result<T> {
    let bytes = without_cdata(bytes)?;
    let mut reader = Deserializer::new(&bytes);
    let value = T::deserialize(&mut reader).and_then(|value| reader.expect_eof().map(|()| value));
    value.map_err(|error| malformed_xml(format!("the XML does not follow S3's schema: {error}")))
}

pub fn document(value: &impl Serialize) -> Result<String> {
    let mut bytes = DECLARATION.as_bytes().to_vec();
    value.serialize(&mut Serializer::new(&mut bytes)).map_err(S3Error::internal_error)?;
    String::from_utf8(bytes).map_err(S3Error::internal_error)
}

pub fn respond(document: String) -> Response {
    let mut response = Response::new(Body::from(document));
    response.headers_mut().set("content-type", "application/xml");
    response
}

/// A reply that is written as it is made: the types of s3s cannot mix versions with delete markers.
pub struct Xml {
    text: String,
    root: &'static str,
}

impl Xml {
    pub fn new(root: &'static str) -> Self {
        Self { text: [DECLARATION, "<", root, NAMESPACE, ">"].concat(), root }
    }

    pub fn bare(root: &'static str) -> Self {
        Self { text: [DECLARATION, "<", root, ">"].concat(), root }
    }

    pub fn nest(&mut self, name: &str, fill: impl FnOnce(&mut Self) -> &mut Self) -> &mut Self {
        self.text.extend(["<", name, ">"]);
        fill(self).text.extend(["</", name.split(' ').next().unwrap_or(name), ">"]);
        self
    }

    /// Text of the root itself.
    pub fn content(&mut self, mut text: &str) -> &mut Self {
        while let Some(index) =
            text.bytes().position(|byte| matches!(byte, ..b' ' | b'<' | b'>' | b'&'))
        {
            self.text.push_str(&text[..index]);
            _ = write!(self.text, "&#{};", text.as_bytes()[index]);
            text = &text[index + 1..];
        }
        self.text.push_str(text);
        self
    }

    pub fn text(&mut self, name: &str, text: impl AsRef<str>) -> &mut Self {
        self.nest(name, |xml| xml.content(text.as_ref()))
    }

    pub fn optional(&mut self, name: &str, text: Option<impl AsRef<str>>) -> &mut Self {
        text.into_iter().fold(self, |xml, text| xml.text(name, text))
    }

    /// A number or a truth value.
    pub fn value(&mut self, name: &str, value: impl Display) -> &mut Self {
        self.nest(name, |xml| {
            _ = write!(xml.text, "{value}");
            xml
        })
    }

    pub fn owner(&mut self, name: &str) -> &mut Self {
        self.nest(name, |xml| xml.text("ID", OWNER).text("DisplayName", OWNER))
    }

    pub fn respond(&mut self) -> Response {
        self.text.extend(["</", self.root, ">"]);
        respond(std::mem::take(&mut self.text))
    }
}
