//! `coppice token`. Doc comments on commands are help text.

use clap::Subcommand;
use coppice_access::TokenId;
use coppice_client::Client;

use crate::api::{NewToken, Scope, Token, TokenRequest, VolumeName};
use crate::cli::CliError;
use crate::cli::output::Output;
use crate::cli::report::{table, time};

#[derive(Subcommand)]
pub enum TokenCommand {
    /// Make a token for one volume and its checkpoints, or for everything; it is shown only once
    Create {
        #[arg(value_name = "VOL", required_unless_present = "admin")]
        volume: Option<VolumeName>,
        /// Allow no change
        #[arg(long)]
        read_only: bool,
        /// Allow all that the host's owner may do
        #[arg(long, conflicts_with_all = ["volume", "read_only"])]
        admin: bool,
        /// End it after this long, such as 90s, 1h or 30d [default: never]
        #[arg(long, value_name = "TIME", value_parser = parse_seconds)]
        expires: Option<u64>,
    },
    /// List tokens, without their secrets
    List,
    /// End a token, all that were made with it, and their connections
    Revoke { id: TokenId },
}

pub async fn run(
    command: TokenCommand,
    client: &mut Client,
    output: &mut Output,
) -> Result<(), CliError> {
    match command {
        TokenCommand::Create { volume, read_only, admin, expires } => {
            let request = TokenRequest { volume, read_only, admin, expires_in_seconds: expires };
            let new = client.create_token(request).await?;
            output.show(&new, report(&new))
        }
        TokenCommand::List => {
            let tokens = client.tokens().await?;
            let row = |it: &Token| {
                let made_by = it.made_by.clone().unwrap_or_else(|| "-".to_owned());
                [it.id.clone(), time(it.created_unix_ms), expiry(it), made_by, reach(&it.scope)]
            };
            let heading = ["ID", "CREATED", "EXPIRES", "MADE BY", "REACHES"].map(String::from);
            let rows = Vec::from_iter([heading].into_iter().chain(tokens.iter().map(row)));
            output.show(&tokens, table(&rows))
        }
        TokenCommand::Revoke { id } => {
            let revoked = client.revoke_token(&id.to_string()).await?;
            output.show(&revoked, format_args!("revoked {id}"))
        }
    }
}

fn parse_seconds(text: &str) -> Result<u64, String> {
    let life = humantime::parse_duration(text.trim());
    life.map(|life| life.as_secs())
        .map_err(|error| format!("{error}: write a time such as 90s, 1h or 30d"))
}

pub fn report(new: &NewToken) -> String {
    let rows = [
        ["id:", &new.about.id],
        ["reaches:", &reach(&new.about.scope)],
        ["expires:", &expiry(&new.about)],
        ["token:", new.token.reveal()],
        ["access_key_id:", &new.access_key_id],
        ["secret_access_key:", new.secret_access_key.reveal()],
    ];
    table(&rows.map(|row| row.map(String::from)))
}

fn expiry(token: &Token) -> String {
    token.expires_unix_ms.map_or_else(|| "never".to_owned(), time)
}

fn reach(scope: &Scope) -> String {
    match scope {
        Scope::Admin => "everything (admin)".to_owned(),
        Scope::Volume { volume, read_only: true, .. } => format!("{volume} (read-only)"),
        Scope::Volume { volume, .. } => volume.to_string(),
    }
}
