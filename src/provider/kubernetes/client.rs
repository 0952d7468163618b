//! The connection to the API server, and its errors in plain words.

use anyhow::{Context, Result, anyhow};
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::TokioExecutor;
use kube::client::{Body, ConfigExt};
use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::{Client, Config};

use crate::settings;

async fn config(settings: &settings::Provider) -> Result<Config> {
    let options = KubeConfigOptions { context: settings.context.clone(), ..Default::default() };
    Ok(match (&settings.kubeconfig, &settings.context) {
        (Some(file), _) => Config::from_custom_kubeconfig(Kubeconfig::read_from(file)?, &options).await?,
        (None, Some(_)) => Config::from_kubeconfig(&options).await?,
        (None, None) => Config::infer().await?,
    })
}

/// With the server's address.
pub async fn open(settings: &settings::Provider) -> Result<(Client, String)> {
    // These errors repeat their causes, so only the outermost is kept.
    let mut config = config(settings).await.map_err(|error| anyhow!("{error}")).context(
        "cannot find credentials for the cluster; set the provider's `kubeconfig`, or run the server in a pod",
    )?;
    config.default_namespace = settings.namespace.clone().unwrap_or(config.default_namespace);
    let url = config.cluster_url.to_string();
    if config.proxy_url.is_some() {
        return Ok((Client::try_from(config)?, url));
    }
    // kube's own client leaves Nagle's algorithm on, which costs each request to an agent 40 ms.
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    tcp.set_nodelay(true);
    tcp.set_connect_timeout(config.connect_timeout);
    tcp.set_keepalive(Some(std::time::Duration::from_secs(30)));
    let http = hyper_util::client::legacy::Client::builder(TokioExecutor::new())
        .build::<_, Body>(config.rustls_https_connector_with_connector(tcp)?);
    let service = tower::ServiceBuilder::new()
        .layer(config.base_uri_layer())
        .option_layer(config.auth_layer()?)
        .layer(config.extra_headers_layer()?)
        .map_err(tower::BoxError::from)
        .service(http);
    Ok((Client::new(service, config.default_namespace), url))
}

pub fn plainly(error: kube::Error) -> anyhow::Error {
    match error {
        kube::Error::Api(status) if status.is_forbidden() && status.message.contains(" cannot ") => {
            anyhow!("{}; grant the rights in deploy/kubernetes.yaml", status.message)
        }
        kube::Error::Api(status) if status.code == 401 => anyhow!("the cluster refuses the credentials"),
        kube::Error::Api(status) => anyhow!("the cluster refuses: {}", status.message),
        other => anyhow!("cannot talk to the API server: {}", anyhow::Error::new(other).root_cause()),
    }
}

/// Takes one kind of refusal for success.
pub fn tolerating<T>(fine: fn(&kube::core::Status) -> bool, outcome: kube::Result<T>) -> Result<()> {
    match outcome {
        Err(kube::Error::Api(status)) if fine(&status) => Ok(()),
        outcome => outcome.map(drop).map_err(plainly),
    }
}
