use hyper::Method;
use url::form_urlencoded::byte_serialize;

use crate::Client;
use crate::api::{NewToken, Page, Paging, Revoked, Token, TokenRequest};
use crate::error::Result;

/// Tokens.
impl Client {
    /// Only this reply holds the token's secrets.
    pub async fn create_token(&mut self, request: TokenRequest) -> Result<NewToken> {
        self.post("/v1/tokens", request).await
    }

    /// Oldest first.
    pub async fn tokens(&mut self) -> Result<Vec<Token>> {
        let mut all: Vec<Token> = self.all_pages("/v1/tokens?").await?;
        all.sort_by_key(|token| token.created_unix_ms);
        Ok(all)
    }

    /// Some tokens, by id.
    pub async fn tokens_page(&mut self, paging: &Paging) -> Result<Page<Token>> {
        self.page("/v1/tokens?", paging).await
    }

    /// Ends a token, and the connections that use it.
    pub async fn revoke_token(&mut self, id: &str) -> Result<Revoked> {
        let id = String::from_iter(byte_serialize(id.trim().as_bytes()));
        self.call(Method::DELETE, &format!("/v1/tokens/{id}")).await
    }
}
