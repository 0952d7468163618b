//! `pools`, `benches`, `leases` and `rebuild`.

use anyhow::Result;
use reqwest::Method;

use super::client::Client;
use super::screen::{or_dash, print, print_json, print_table, roughly, say, word};
use crate::moment::Moment;
use crate::pool::{BenchStatus, LabStatus, PoolStatus, ProviderStatus};
use crate::store::Phase;
use crate::web::leases::LeaseView;

pub async fn list(client: &Client, json: bool) -> Result<()> {
    let pools: Vec<PoolStatus> = client.get(&["pools"]).await?;
    if json {
        return print_json(&pools);
    }
    let row = |pool: &PoolStatus| {
        let state = match (&pool.error, &pool.building, &pool.short) {
            (_, Some(doing), _) => format!("building {}: {doing}", pool.lab_version.as_deref().unwrap_or_default()),
            (Some(_), ..) if pool.version.is_some() => "serving, but see below".into(),
            (Some(_), ..) => "broken; see below".into(),
            (_, _, Some(why)) => why.lines().next().unwrap_or_default().into(),
            _ if pool.version.is_none() => "built when first asked for".into(),
            _ if pool.version != pool.lab_version => "behind the lab; its build waits for room".into(),
            _ => String::new(),
        };
        let [warm, leased, starting, waiting] =
            [pool.warm, pool.leased, pool.starting, pool.waiting].map(|count| count.to_string());
        [pool.role.clone(), or_dash(pool.version.as_ref()), warm, leased, starting, waiting, state]
    };
    print_table(["ROLE", "VERSION", "WARM", "LEASED", "STARTING", "WAITING", ""], pools.iter().map(row))?;
    pools
        .iter()
        .filter_map(|pool| Some((&pool.role, pool.error.as_ref()?)))
        .try_for_each(|(role, error)| print(format_args!("\n{role}: {error}")))?;
    let (lab, providers): (LabStatus, Vec<ProviderStatus>) =
        tokio::try_join!(client.get(&["lab"]), client.get(&["providers"]))?;
    lab.error.inspect(|error| say(format_args!("the lab stays at commit {:.12}: {error}", lab.commit)));
    for provider in providers {
        provider
            .error
            .iter()
            .chain(&provider.notices)
            .for_each(|notice| say(format_args!("provider {}: {notice}", provider.name)));
    }
    Ok(())
}

pub async fn benches(client: &Client, json: bool) -> Result<()> {
    let benches: Vec<BenchStatus> = client.get(&["benches"]).await?;
    if json {
        return print_json(&benches);
    }
    let row = |bench: BenchStatus| {
        let left = bench.expires_at.map(|at| roughly(at.since(Moment::now())));
        [
            bench.id.to_string(),
            or_dash(bench.name),
            bench.role,
            bench.role_version,
            bench.provider,
            bench.phase.filter(|&phase| phase != Phase::Running).map_or(word(bench.state), word),
            or_dash(bench.lease),
            or_dash(left),
            bench.doing.unwrap_or_default(),
        ]
    };
    print_table(
        ["BENCH", "NAME", "ROLE", "VERSION", "PROVIDER", "STATE", "LEASE", "LEFT", ""],
        benches.into_iter().map(row),
    )
}

pub async fn leases(client: &Client, json: bool) -> Result<()> {
    let leases: Vec<LeaseView> = client.get(&["leases"]).await?;
    if json {
        return print_json(&leases);
    }
    let row = |lease: LeaseView| {
        let left = lease.grace_until.or(lease.expires_at).map(|at| roughly(at.since(Moment::now())));
        let benches = lease.benches.iter().map(|bench| bench.name.as_str()).collect::<Vec<_>>().join(" ");
        [
            lease.id.to_string(),
            or_dash(lease.name),
            lease.grace_until.map_or(word(lease.state), |_| "recoverable".into()),
            lease.owner,
            word(lease.priority),
            or_dash(left),
            lease.waiting.map_or(benches, |waiting| waiting.reason),
        ]
    };
    print_table(["LEASE", "NAME", "STATE", "USER", "PRIORITY", "LEFT", "BENCHES"], leases.into_iter().map(row))
}

pub async fn rebuild(client: &Client, role: &str) -> Result<()> {
    client.once(client.request(Method::POST, &["pools", role, "rebuild"])).await?;
    say(format_args!(
        "role {role} is due for a new build; `benchyard pools` and `benchyard logs {role}` show how far it is"
    ));
    Ok(())
}
