//! A namespace's capacity, from its quotas.

use k8s_openapi::api::core::v1::ResourceQuota;
use kube::ResourceExt;

/// The least that any quota allows of a resource, in benches' sizes, and that quota's name.
pub fn least(quotas: &[ResourceQuota], resource: &str, overcommit: u32) -> Option<(f64, String)> {
    let keys = [("", overcommit), ("requests.", overcommit), ("limits.", 1)];
    let bounds = quotas.iter().flat_map(|quota| {
        // One with scopes may not apply to benches; if it does, they wait for it.
        let spec = quota.spec.as_ref().filter(|spec| spec.scopes.is_none() && spec.scope_selector.is_none());
        keys.iter().filter_map(move |(kind, factor)| {
            let hard = spec?.hard.as_ref()?.get(&format!("{kind}{resource}"))?;
            Some((amount(&hard.0)? * f64::from(*factor), quota.name_any()))
        })
    });
    bounds.min_by(|a, b| a.0.total_cmp(&b.0))
}

fn amount(quantity: &str) -> Option<f64> {
    let number = quantity.trim_end_matches(char::is_alphabetic);
    let power = |letter: &str| Some(1 + "KMGTPE".find(&letter.to_uppercase())? as i32);
    let unit = match &quantity[number.len()..] {
        "" => 1.0,
        "m" => 0.001,
        suffix => match suffix.strip_suffix('i') {
            Some(letter) => 1024f64.powi(power(letter)?),
            None => 1000f64.powi(power(suffix)?),
        },
    };
    Some(number.parse::<f64>().ok()? * unit)
}

#[cfg(test)]
mod tests {
    #[test]
    fn quantities_are_read_as_the_cluster_writes_them() {
        for (text, value) in
            [("2", 2.0), ("1500m", 1.5), ("2k", 2e3), ("3G", 3e9), ("2Gi", 2_147_483_648.0), ("1e3", 1e3)]
        {
            assert_eq!(super::amount(text), Some(value), "{text}");
        }
    }
}
