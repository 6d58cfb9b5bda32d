//! `coppice token`. Doc comments on commands are help text.

use clap::Subcommand;
use coppice_access::TokenId;
use coppice_client::Client;

use crate::api::{Scope, Token, TokenRequest, VolumeName};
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
            let new = client.create_token(request).await?;
            let rows = [
                ["id:", &new.about.id],
                ["reaches:", &reach(&new.about.scope)],
                ["token:", new.token.reveal()],
                ["access_key_id:", &new.access_key_id],
                ["secret_access_key:", new.secret_access_key.reveal()],
            ];
            output.show(&new, table(&rows.map(|row| row.map(String::from))))
        }
        TokenCommand::List => {
            let tokens = client.tokens().await?;
            let row = |it: &Token| [it.id.clone(), time(it.created_unix_ms), reach(&it.scope)];
            let heading = ["ID", "CREATED", "REACHES"].map(String::from);
            let rows = Vec::from_iter([heading].into_iter().chain(tokens.iter().map(row)));
            output.show(&tokens, table(&rows))
        }
        TokenCommand::Revoke { id } => {
            let revoked = client.revoke_token(&id.to_string()).await?;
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
