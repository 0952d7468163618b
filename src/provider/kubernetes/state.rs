//! What a pod's status means, in plain words.

use std::net::IpAddr;

use k8s_openapi::api::core::v1::Pod;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum State {
    /// No node takes it now.
    Unschedulable(String),
    Starting,
    Running(Option<IpAddr>),
    /// It will never run, or never again.
    Over(String),
}

impl State {
    pub fn of(pod: &Pod) -> State {
        let Some(status) = &pod.status else { return State::Starting };
        let text =
            |message: &Option<String>| message.as_deref().unwrap_or_default().trim_end_matches(['.', ' ']).to_owned();
        let condition = |kind: &str, value: &str| {
            status.conditions.iter().flatten().find(|condition| condition.type_ == kind && condition.status == value)
        };
        let container = status.container_statuses.iter().flatten().next();
        let state = container.and_then(|container| container.state.as_ref());
        let leaving = pod.metadata.deletion_timestamp.is_some() || status.phase.as_deref() == Some("Failed");
        // The condition alone may come to nothing.
        if let Some(disruption) = condition("DisruptionTarget", "True").filter(|_| leaving) {
            return State::Over(format!("the cluster evicted its pod ({})", text(&disruption.message)));
        }
        if status.reason.as_deref() == Some("Evicted") {
            return State::Over(format!("the cluster evicted its pod ({})", text(&status.message)));
        }
        if pod.metadata.deletion_timestamp.is_some() {
            return State::Over(DELETED.into());
        }
        if let Some(ended) = state.and_then(|state| state.terminated.as_ref()) {
            return State::Over(match ended.reason.as_deref() {
                Some("OOMKilled") => "its pod ran out of memory; raise the role's `size.memory`".into(),
                _ => {
                    format!("its pod ended with status {} {}", ended.exit_code, text(&ended.message)).trim_end().into()
                }
            });
        }
        if leaving {
            return State::Over(format!("the node refused its pod: {}", text(&status.message)));
        }
        if let (Some(container), Some(waiting)) = (container, state.and_then(|state| state.waiting.as_ref())) {
            match waiting.reason.as_deref().unwrap_or_default() {
                reason if reason.contains("Image") => {
                    return State::Over(format!(
                        "the cluster cannot pull the image {}: {}; check its name, and the provider's `pull_secrets` and `pull_policy`",
                        container.image,
                        text(&waiting.message)
                    ));
                }
                reason if reason.ends_with("Error") => {
                    return State::Over(format!("the cluster cannot start its container: {}", text(&waiting.message)));
                }
                _ => {}
            }
        }
        match condition("PodScheduled", "False") {
            _ if state.is_some_and(|state| state.running.is_some()) => {
                State::Running(status.pod_ip.as_ref().and_then(|address| address.parse().ok()))
            }
            Some(unscheduled) => {
                let why = text(&unscheduled.message);
                let why = why.split(". preemption:").next().unwrap_or_default();
                State::Unschedulable(format!("no node of the cluster can take its pod ({why})"))
            }
            None => State::Starting,
        }
    }
}

pub const DELETED: &str = "somebody deleted its pod";

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    /// Those that the test cluster can't bring about.
    #[test]
    fn failures_name_their_cause() {
        let container = |state| json!({ "containerStatuses": [{ "name": "bench", "image": "x:1", "imageID": "", "ready": false, "restartCount": 0, "state": state }] });
        for (status, cause) in [
            (
                container(json!({ "waiting": { "reason": "ErrImagePull", "message": "denied" } })),
                "cannot pull the image x:1: denied",
            ),
            (container(json!({ "waiting": { "reason": "ImagePullBackOff" } })), "cannot pull the image x:1"),
            (container(json!({ "terminated": { "reason": "OOMKilled", "exitCode": 137 } })), "ran out of memory"),
            (
                json!({ "phase": "Failed", "reason": "Evicted", "message": "The node was low on memory." }),
                "evicted its pod (The node was low on memory)",
            ),
            (json!({ "phase": "Failed", "reason": "OutOfcpu", "message": "no cpu" }), "refused its pod: no cpu"),
        ] {
            let state = State::of(&serde_json::from_value(json!({ "status": status })).unwrap());
            assert!(matches!(&state, State::Over(why) if why.contains(cause)), "{state:?}");
        }
    }
}
