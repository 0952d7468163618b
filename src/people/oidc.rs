//! Signing in through an OpenID Connect provider: the code flow, with PKCE.

use std::io;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use openidconnect::core::{
    CoreAuthenticationFlow, CoreClient, CoreGenderClaim, CoreJweContentEncryptionAlgorithm, CoreJwsSigningAlgorithm,
    CoreProviderMetadata,
};
use openidconnect::{
    AdditionalClaims, AsyncHttpClient, AuthorizationCode, ClientId, ClientSecret, CsrfToken, EndpointMaybeSet,
    EndpointNotSet, EndpointSet, HttpRequest, HttpResponse, IdToken, IssuerUrl, Nonce, OAuth2TokenResponse,
    PkceCodeChallenge, PkceCodeVerifier, RedirectUrl, Scope, TokenResponse, UserInfoClaims,
};
use reqwest::{Url, redirect};
use serde::{Deserialize, Serialize};

use super::{AccountWish, People};
use crate::pool::Refusal;
use crate::settings::Oidc;
use crate::store::{Access, Account};

const MAX_ANSWER: usize = 4 << 20;

type Client =
    CoreClient<EndpointSet, EndpointNotSet, EndpointNotSet, EndpointNotSet, EndpointMaybeSet, EndpointMaybeSet>;

/// What the browser holds while it is away at the provider.
#[derive(Serialize, Deserialize)]
pub struct Departure {
    state: String,
    nonce: String,
    verifier: String,
}

#[derive(Debug, Serialize, Deserialize)]
struct Groups {
    groups: Option<Vec<String>>,
}

impl AdditionalClaims for Groups {}

struct Identity {
    subject: String,
    name: Option<String>,
    email: Option<String>,
    email_verified: bool,
    groups: Vec<String>,
}

struct Http(reqwest::Client);

impl<'c> AsyncHttpClient<'c> for Http {
    type Error = io::Error;
    type Future = futures_util::future::BoxFuture<'c, io::Result<HttpResponse>>;

    fn call(&'c self, request: HttpRequest) -> Self::Future {
        let ask = async move {
            let answer = self.0.execute(request.try_into()?).await?;
            let mut response = HttpResponse::default();
            (*response.status_mut(), *response.headers_mut()) = (answer.status(), answer.headers().clone());
            *response.body_mut() = crate::bounded::answer(answer, MAX_ANSWER).await?;
            anyhow::Ok(response)
        };
        Box::pin(async { ask.await.map_err(io::Error::other) })
    }
}

/// The most that any of these groups gives.
fn access_of(oidc: &Oidc, groups: &[String]) -> Option<Access> {
    let member = |named: &[String]| named.iter().any(|name| name == "*" || groups.contains(name));
    let levels = [(Access::Admin, &oidc.admins), (Access::Tester, &oidc.testers), (Access::Viewer, &oidc.viewers)];
    levels.into_iter().find(|(_, named)| member(named)).map(|(access, _)| access)
}

impl People {
    fn oidc(&self) -> Result<&Oidc> {
        let missing =
            || Refusal::NotFound("this server has no identity provider; `web.oidc` in its settings names one".into());
        Ok(self.settings.web.oidc.as_ref().ok_or_else(missing)?)
    }

    /// Anew each time, so that the provider may change its keys.
    async fn discover(&self, oidc: &Oidc) -> Result<(Client, Http)> {
        let http = crate::settings::http_client(oidc.ca.as_deref(), None)?;
        let http = Http(http.redirect(redirect::Policy::none()).timeout(Duration::from_secs(15)).build()?);
        let provider = CoreProviderMetadata::discover_async(IssuerUrl::new(oidc.issuer.clone())?, &http).await?;
        let secret = oidc.client_secret.as_ref().map(|secret| secret.reveal().map(ClientSecret::new)).transpose()?;
        let back = self.settings.link("sign-in/oidc/back").context("the settings have no `public_url`")?;
        let client = CoreClient::from_provider_metadata(provider, ClientId::new(oidc.client_id.clone()), secret);
        Ok((client.set_redirect_uri(RedirectUrl::new(back)?), http))
    }

    /// Where to send the browser.
    pub async fn depart(&self) -> Result<(Url, Departure)> {
        let oidc = self.oidc()?;
        let (client, _) = self.discover(oidc).await.map_err(|error| failed(oidc, error))?;
        let (challenge, verifier) = PkceCodeChallenge::new_random_sha256();
        let scopes = ["profile", "email"].map(String::from).into_iter().chain(oidc.scopes.iter().cloned());
        let request =
            client.authorize_url(CoreAuthenticationFlow::AuthorizationCode, CsrfToken::new_random, Nonce::new_random);
        let (url, state, nonce) = request.add_scopes(scopes.map(Scope::new)).set_pkce_challenge(challenge).url();
        Ok((
            url,
            Departure { state: state.into_secret(), nonce: nonce.secret().clone(), verifier: verifier.into_secret() },
        ))
    }

    async fn exchange(&self, oidc: &Oidc, departure: Departure, code: String) -> Result<Identity> {
        let (client, http) = self.discover(oidc).await?;
        let request = client.exchange_code(AuthorizationCode::new(code))?;
        let tokens = request.set_pkce_verifier(PkceCodeVerifier::new(departure.verifier)).request_async(&http).await?;
        // Read again, because the stock client drops claims that it doesn't know.
        let id: IdToken<Groups, CoreGenderClaim, CoreJweContentEncryptionAlgorithm, CoreJwsSigningAlgorithm> =
            tokens.id_token().context("it sent no ID token")?.to_string().parse()?;
        let claims = id.claims(&client.id_token_verifier(), &Nonce::new(departure.nonce))?;
        // Providers differ in which of the two carries what.
        let info: Option<UserInfoClaims<Groups, CoreGenderClaim>> =
            match client.user_info(tokens.access_token().clone(), Some(claims.subject().clone())) {
                Ok(request) => Some(request.request_async(&http).await?),
                Err(_) => None,
            };
        let info = info.as_ref();
        let email = claims.email().map(|email| (email, claims.email_verified()));
        let (email, verified) = email.or_else(|| Some((info?.email()?, info?.email_verified()))).unzip();
        let groups = claims.additional_claims().groups.as_ref().or_else(|| info?.additional_claims().groups.as_ref());
        Ok(Identity {
            subject: format!("{} {}", claims.issuer().as_str(), claims.subject().as_str()),
            name: claims.preferred_username().or_else(|| info?.preferred_username()).map(|name| name.to_string()),
            email: email.map(|email| email.to_string()),
            email_verified: verified.flatten() == Some(true),
            groups: groups.cloned().unwrap_or_default(),
        })
    }

    /// The account of the person whom the provider has sent back.
    pub async fn arrive(&self, departure: Option<Departure>, state: &str, code: String) -> Result<Account> {
        let oidc = self.oidc()?;
        let Some(departure) = departure.filter(|departure| departure.state == state) else {
            bail!(Refusal::Forbidden("this sign-in took too long, or began in another browser; start it again".into()));
        };
        let who = self.exchange(oidc, departure, code).await.map_err(|error| failed(oidc, error))?;
        let by_groups = [&oidc.viewers, &oidc.testers, &oidc.admins].iter().any(|groups| !groups.is_empty());
        let (access, unwelcome) = (access_of(oidc, &who.groups), || {
            Refusal::Forbidden("the identity provider knows you, but you have no access here; ask an admin".into())
        });
        if access.is_none() && by_groups {
            self.store.put_out(&who.subject).await?;
            bail!(unwelcome());
        }
        let email = who.email.clone().filter(|email| email.parse::<lettre::Address>().is_ok());
        if let Some(email) = email.as_ref().filter(|_| who.email_verified)
            && self.store.account_of_subject(&who.subject).await?.is_none()
        {
            self.store.link_account(email, &who.subject).await?;
        }
        if let Some(account) = self.store.account_of_subject(&who.subject).await? {
            ensure!(!account.disabled, unwelcome());
            self.store
                .change_account(&account.name, email.as_deref().map(|email| (email, who.email_verified)), access, None)
                .await?;
            return self.account(&account.name).await;
        }
        let (access, name) = (access.ok_or_else(unwelcome)?, who.name.or(who.email).unwrap_or_default().to_lowercase());
        // People choose their name at the provider, and would get its leases.
        ensure!(
            !self.store.knows_user(&name).await?,
            Refusal::Conflict(format!(
                "somebody else here is called `{name}`; ask an admin to make an account for your mail address"
            ))
        );
        self.add_account(AccountWish { name, email, access }, Some(who.subject)).await
    }
}

fn failed(oidc: &Oidc, error: anyhow::Error) -> Refusal {
    tracing::warn!("cannot sign in through {}: {error:#}", oidc.issuer);
    Refusal::Unreachable(format!("cannot sign in through {}: {error}; the server's log has more", oidc.issuer))
}
