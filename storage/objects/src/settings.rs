//! A bucket's configuration.

use coppice_posix::layout::{VOLUME, load, store, volume as facet};
use coppice_volume::keyed::{Draft, Key};
use serde::{Deserialize, Serialize};

use crate::editor::Editor;
use crate::lifecycle::DAY_NANOS;
use crate::request::Setting;
use crate::{Mode, ObjectError, Result, Retention, Rule, Time, Tree};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Versioning {
    Enabled,
    Suspended,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Period {
    Days(u32),
    Years(u32),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct DefaultRetention {
    pub mode: Mode,
    pub period: Period,
}

impl DefaultRetention {
    pub(crate) fn starting(self, now: Time) -> Retention {
        let days = match self.period {
            Period::Days(days) => i128::from(days),
            // Never short of the calendar's years.
            Period::Years(years) => i128::from(years) * 365 + i128::from(years.div_ceil(4)),
        };
        // Clients see milliseconds, and must be able to send back what they saw.
        Retention { mode: self.mode, until: Time(now.0 - now.0 % 1_000_000 + days * DAY_NANOS) }
    }
}

/// What the gateway keeps here as it is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Document {
    Cors = 1,
    Tags = 2,
    Region = 3,
    Lifecycle = 4,
}

impl Document {
    fn key(self) -> Key {
        let facet = if self == Self::Lifecycle { facet::OWN_SETTINGS } else { facet::SETTINGS };
        Key::new(VOLUME, facet, self as u64)
    }

    pub(crate) async fn load(self, tree: &impl Tree) -> Result<Option<String>> {
        Ok(load(tree, self.key()).await?)
    }

    fn put<S: Tree>(self, draft: &mut Draft<'_, S>, text: Option<String>) {
        match text {
            Some(text) => store(draft, self.key(), &text),
            None => draft.remove(self.key()),
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Settings {
    pub(crate) volume_id: u64,
    /// `None` if it was never set.
    pub versioning: Option<Versioning>,
    /// `Some` if Object Lock is enabled.
    pub lock: Option<Option<DefaultRetention>>,
    pub(crate) rules: Vec<Rule>,
}

impl Settings {
    pub(crate) async fn load(tree: &impl Tree, volume_id: u64) -> Result<Self> {
        let versioning = load(tree, Key::new(VOLUME, facet::SETTINGS, 0)).await?;
        let own = load(tree, Key::new(VOLUME, facet::OWN_SETTINGS, 0)).await?;
        let (lock, rules) = own.unwrap_or_default();
        Ok(Self { volume_id, versioning, lock, rules })
    }

    pub(crate) fn makes_versions(&self) -> bool {
        self.versioning == Some(Versioning::Enabled)
    }
}

impl Editor<'_> {
    pub async fn configure(&mut self, setting: Setting) -> Result<()> {
        self.claim_home().await?;
        let (mut draft, settings) = (Draft::new(&self.tree), &mut self.settings);
        match setting {
            Setting::Versioning(versioning) => {
                settings.versioning = Some(versioning);
                store(&mut draft, Key::new(VOLUME, facet::SETTINGS, 0), &versioning);
            }
            Setting::Lock(default) => settings.lock = Some(default),
            Setting::Lifecycle(rules, text) => {
                settings.rules = rules;
                Document::Lifecycle.put(&mut draft, text);
            }
            Setting::Document(document, text) => document.put(&mut draft, text),
        }
        if settings.lock.is_some() && !settings.makes_versions() {
            return Err(ObjectError::LockNeedsVersioning);
        }
        let own = (settings.lock, &settings.rules);
        store(&mut draft, Key::new(VOLUME, facet::OWN_SETTINGS, 0), &own);
        Ok(self.tree.stage(draft.into_changes()).await?)
    }
}
