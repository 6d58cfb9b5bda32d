//! A request's way from the connection to its operation.

use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use async_trait::async_trait;
use coppice_access::audit::Attempt;
use coppice_access::{Tokens, Visitor};
use coppice_engine::Engine;
use coppice_objects::Time;
use futures::FutureExt;
use hyper::http::Extensions;
use hyper::http::request::Parts;
use hyper::{HeaderMap, Method, Request, Uri};
use s3s::route::S3Route;
use s3s::service::{S3Service, S3ServiceBuilder};
use s3s::validation::NameValidation;
use s3s::{Body, S3, S3Request, S3Response};

use crate::address::{Address, Domains};
use crate::buffers::Buffers;
use crate::call::Call;
use crate::error::{self, denied, fault, of_access};
use crate::signature::{self, CLAIMED, Keys, Scheme};
use crate::text::Headers;
use crate::{Response, Result, audit, chunks, cors, form, operations};

pub struct Options {
    /// Besides `localhost`, the names whose subdomains are buckets.
    pub domains: Vec<String>,
    /// For the bodies that are on their way in or out.
    pub buffer_bytes: u64,
}

/// What every request needs.
pub struct Context {
    pub engine: Engine,
    pub tokens: Tokens,
    /// Apart, so that a client which feeds downloads into uploads cannot wait for itself.
    pub upload_buffers: Buffers,
    pub download_buffers: Buffers,
}

impl Context {
    pub fn now(&self) -> Time {
        self.engine.runtime().now().into()
    }
}

pub struct Gateway {
    context: Arc<Context>,
    domains: Domains,
    verifier: S3Service,
    next_request_id: AtomicU64,
}

/// A request whose signature s3s is about to check.
#[derive(Clone)]
struct Admitted {
    address: Address,
    scheme: Scheme,
    request_id: String,
    visitor: Arc<Visitor>,
}

impl Gateway {
    pub fn new(engine: Engine, tokens: Tokens, options: &Options) -> Self {
        let next_request_id = u64::from_le_bytes(engine.runtime().random_bytes()).into();
        let [upload_buffers, download_buffers] =
            [(); 2].map(|()| Buffers::new(options.buffer_bytes / 2));
        let context = Arc::new(Context { engine, tokens, upload_buffers, download_buffers });
        let (domains, router) = (Domains::new(&options.domains), || Router(context.clone()));
        let mut builder = S3ServiceBuilder::new(router());
        builder.set_route(router());
        builder.set_validation(router());
        builder.set_auth(Keys(context.tokens.clone()));
        builder.set_host(domains.clone());
        Self { verifier: builder.build(), context, domains, next_request_id }
    }

    pub fn refuse_plain() -> Response {
        error::respond(&error::invalid_request("this address needs TLS: use https://"), "/", "")
    }

    pub async fn answer(&self, request: Request<Body>, visitor: Arc<Visitor>) -> Response {
        let id = format!("{:016X}", self.next_request_id.fetch_add(1, Ordering::Relaxed));
        let (mut request, body) = request.into_parts();
        let uri = request.uri.clone();
        let (mut allowance, mut attempt) = (HeaderMap::new(), None);
        let answer = async {
            let address = Address::parse(&request, &self.domains)?;
            if request.method == Method::OPTIONS {
                return cors::preflight(&self.context, &address, &request).boxed().await;
            }
            if request.headers.contains_key("origin") {
                allowance = cors::allowance(&self.context, &address, &request).boxed().await;
            }
            attempt = audit::begin(&request.method, &address, visitor.address());
            if let Some(attempt) = &attempt {
                request.extensions.insert(attempt.clone());
            }
            self.admit(address, request, body, &id, visitor).await
        };
        let mut response =
            answer.await.unwrap_or_else(|error| error::respond(&error, uri.path(), &id));
        if let Some(attempt) = attempt {
            audit::end(attempt, &response);
        }
        response.headers_mut().extend(allowance);
        response.headers_mut().set("x-amz-request-id", id);
        response
    }

    async fn admit(
        &self,
        address: Address,
        mut request: Parts,
        mut body: Body,
        id: &str,
        visitor: Arc<Visitor>,
    ) -> Result<Response> {
        // s3s would accept a form's signature without its policy, so it must never see one.
        let is_form = |kind: &hyper::header::HeaderValue| {
            memchr::memmem::find(&kind.as_bytes().to_ascii_lowercase(), b"form-data").is_some()
        };
        if request.method == Method::POST
            && request.headers.get_all("content-type").iter().any(is_form)
        {
            return form::post(&self.context, address, &request.headers, body, &visitor)
                .boxed()
                .await;
        }
        let scheme =
            signature::inspect(&mut request.headers, &address, self.context.now().seconds())?;
        if let Some(kind) = request.headers.text("x-amz-content-sha256")
            && let Some(kind) = kind.strip_prefix("STREAMING-")
        {
            body = chunks::bounded(body, !kind.starts_with("UNSIGNED-"));
        }
        request.extensions.insert(Admitted { address, scheme, request_id: id.to_owned(), visitor });
        let verified = self.verifier.call(Request::from_parts(request, body));
        let response = CLAIMED.scope(Cell::new(None), verified).await;
        response.map_err(|_| fault(500, "InternalError", "cannot write the reply"))
    }
}

/// Takes every request from s3s once its signature is checked.
struct Router(Arc<Context>);

impl S3 for Router {}

impl NameValidation for Router {
    /// A checkpoint's label may have what a bucket's name may not.
    fn validate_bucket_name(&self, _: &str) -> bool {
        true
    }
}

#[async_trait]
impl S3Route for Router {
    fn is_match(&self, _: &Method, _: &Uri, _: &HeaderMap, _: &mut Extensions) -> bool {
        true
    }

    async fn call(&self, mut request: S3Request<Body>) -> Result<S3Response<Body>> {
        let is_signed = request.credentials.is_some() && request.service.as_deref() == Some("s3");
        let grant = CLAIMED.with(Cell::take).filter(|_| is_signed);
        let admitted = grant.zip(request.extensions.remove::<Admitted>());
        let (grant, Admitted { address, scheme, request_id, visitor }) =
            admitted.ok_or_else(|| denied("the request is not signed for S3"))?;
        request.extensions.get::<Attempt>().inspect(|attempt| attempt.identify(&grant));
        let S3Request { input: body, method, uri, mut headers, trailing_headers, .. } = request;
        if scheme == Scheme::Presigned {
            signature::adopt_parameters(&mut headers, &address);
        }
        let call = Call {
            context: self.0.clone(),
            grant,
            address,
            headers,
            body,
            trailers: trailing_headers,
        };
        let response = match visitor.seat(&call.grant).await {
            Ok(()) => operations::perform(call, &method, scheme).await,
            Err(error) => Err(of_access(error)),
        };
        let response =
            response.unwrap_or_else(|error| error::respond(&error, uri.path(), &request_id));
        let (parts, output) = response.into_parts();
        Ok(S3Response {
            output,
            status: Some(parts.status),
            headers: parts.headers,
            extensions: parts.extensions,
        })
    }
}
