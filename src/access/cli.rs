//! `coppice token`. Doc comments on commands are help text.

use clap::Subcommand;
use coppice_access::{Scope, Token, TokenId};
use hyper::Method;

use crate::api::{NewToken, Revoked, TokenRequest, VolumeName};
use crate::cli::CliError;
use crate::cli::output::Output;
use crate::cli::report::{table, time};
use crate::client::{Client, NO_BODY};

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
    },
    /// List tokens, without their secrets
    List,
    /// End a token, and the connections that use it
    Revoke { id: TokenId },
}

pub async fn run(
    command: TokenCommand,
    client: &mut Client,
    output: &mut Output,
) -> Result<(), CliError> {
    match command {
        TokenCommand::Create { volume, read_only, admin } => {
            let request = TokenRequest { volume, read_only, admin };
            let new: NewToken = client.call(Method::POST, "/v1/tokens", Some(&request)).await?;
            let rows = [
                ["id:", &new.about.id.to_string()],
                ["reaches:", &reach(&new.about.scope)],
                ["token:", new.credentials.token.reveal()],
                ["access_key_id:", &new.credentials.access_key_id],
                ["secret_access_key:", new.credentials.secret_access_key.reveal()],
            ];
            output.show(&new, table(&rows.map(|row| row.map(String::from))))
        }
        TokenCommand::List => {
            let tokens: Vec<Token> = client.call(Method::GET, "/v1/tokens", NO_BODY).await?;
            let row = |it: &Token| [it.id.to_string(), time(it.created_unix_ms), reach(&it.scope)];
            let heading = ["ID", "CREATED", "REACHES"].map(String::from);
            let rows = Vec::from_iter([heading].into_iter().chain(tokens.iter().map(row)));
            output.show(&tokens, table(&rows))
        }
        TokenCommand::Revoke { id } => {
            let path = format!("/v1/tokens/{id}");
            let revoked: Revoked = client.call(Method::DELETE, &path, NO_BODY).await?;
            output.show(&revoked, format_args!("revoked {id}"))
        }
    }
}

fn reach(scope: &Scope) -> String {
    match scope {
        Scope::Admin => "everything (admin)".to_owned(),
        Scope::Volume { volume, read_only: true, .. } => format!("{volume} (read-only)"),
        Scope::Volume { volume, .. } => volume.to_string(),
    }
}
