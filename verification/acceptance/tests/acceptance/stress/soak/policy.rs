//! The policy, flags and environment that the replicas of a soak share.
//!
//! | Tool | Rule |
//! |---|---|
//! | `echo` | Has a rate limit for each caller except [`ADMIN`] and the API keys |
//! | `wipe` | Is granted only to [`ADMIN`] |
//! | `read` | Adds the label `untrusted` |
//! | `send` | Is denied by a flow rule after `untrusted` |
//! | `publish` | Needs an approval, which is never given |

use mcpizer_test_stores::MASTER_KEY;

use super::dependencies::{
    EXTRA_TOOLS, MockServices, STDIO_UPSTREAM_INDEX, SoakDependencies, UPSTREAMS,
};
use crate::api_keys::add_key_issuer;
use crate::harness::*;

/// The daily limit of [`BO`], and of each principal of the team `small`.
pub(super) const SMALL_LIMIT: usize = 50;
/// The daily limit of each principal of the team `large`. A replica reserves its units in blocks.
pub(super) const LARGE_LIMIT: usize = 3000;
/// A file in the deployment's directory that the allowlist of the stdio server omits.
pub(super) const UNLISTED_FILE: &str = "unlisted.txt";
pub(super) const UNLISTED_CONTENT: &str = "unlisted-content-3c9e51f7a0b2";

pub(super) fn build_deployment(
    dependencies: &SoakDependencies,
    mocks: &MockServices,
) -> Deployment {
    let mut deployment = Deployment::new()
        .with_env("MCPIZER_STORE", &dependencies.postgres.create_database())
        .with_env("MCPIZER_MASTER_KEY", "env://STORE_KEY")
        .with_env("STORE_KEY", MASTER_KEY)
        .with_audit_file()
        .with_flags(&["--recorder", "store"])
        .with_sign_in()
        .with_webhooks(
            &[("siem", &mocks.webhook_receiver.server)],
            &["approval.requested", "limit.exhausted"],
        );
    if let Some(redis) = &dependencies.redis {
        deployment = deployment.with_env("MCPIZER_USAGE", &redis.get_url());
    }
    deployment.write_file(UNLISTED_FILE, UNLISTED_CONTENT);
    let deployment = add_upstreams(add_key_issuer(deployment), &dependencies.upstreams);
    let mut exchange_account = mocks.issuer.build_exchange_account();
    exchange_account["upstreams"] = json!(UPSTREAMS.map(|(id, ..)| id));
    add_rules(mocks.issuer.add_to(deployment, exchange_account))
}

fn add_upstreams(mut deployment: Deployment, upstreams: &[Upstream]) -> Deployment {
    for (index, ((id, ..), upstream)) in UPSTREAMS.iter().zip(upstreams).enumerate() {
        deployment = (deployment.with_upstream(id, upstream))
            .with_policy_value(&format!("/upstreams/{index}/timeout"), "2s")
            .with_policy_value(&format!("/upstreams/{index}/idle"), "1s");
        for name in EXTRA_TOOLS {
            let mapping = json!({"name": name, "capability": name});
            deployment =
                deployment.with_policy_value(&format!("/upstreams/{index}/tools/-"), mapping);
        }
    }
    let [_, server_directory] = upstreams[STDIO_UPSTREAM_INDEX].build_args();
    deployment.with_policy_value(
        &format!("/upstreams/{STDIO_UPSTREAM_INDEX}/transport/sandbox"),
        json!({"write": [server_directory]}),
    )
}

/// Replaces the grants. The callers of `corp` use exchanged tokens, and all others [`SECRET`].
fn add_rules(deployment: Deployment) -> Deployment {
    let select_issuer = |id: &str| json!({"issuer": id});
    let select_team = |team: &str| json!({"issuer": "corp", "attributes": {"team": team}});
    let build_limited_grant = |selector: Value, account: &str, call_count: usize| {
        let limits = json!({"calls": call_count, "per": "24h"});
        json!({"to": selector, "capabilities": ["use"], "using": account, "limits": limits})
    };
    let mut grants = vec![
        // This limit is never reached. It makes more calls depend on the counters.
        build_limited_grant(select_issuer("ana-key"), "service", 1_000_000_000),
        build_limited_grant(select_issuer("bo-key"), "service", SMALL_LIMIT),
        build_limited_grant(select_team("small"), "as-caller", SMALL_LIMIT),
        build_limited_grant(select_team("large"), "as-caller", LARGE_LIMIT),
        json!({"to": select_issuer("admin-key"), "capabilities": ["use", "administer"], "using": "service"}),
        json!({"to": select_issuer("agents"), "capabilities": ["use"], "using": "service"}),
    ];
    for (issuers, account) in
        [(&["ana-key", "bo-key", "admin-key", "agents"][..], "service"), (&["corp"], "as-caller")]
    {
        let selectors: Value = issuers.iter().copied().map(select_issuer).collect();
        let approval = json!({"by": [select_issuer("ana-key"), select_issuer("admin-key")]});
        grants.extend([
            json!({"to": selectors, "capabilities": ["read", "send"], "using": account}),
            json!({"to": selectors, "capabilities": ["publish"], "using": account, "approval": approval}),
        ]);
    }
    let flow_rule = json!({"id": "no-sending", "after": ["untrusted"], "capabilities": ["send"]});
    deployment
        .with_policy_value("/capabilities/-", json!({"id": "read", "labels": ["untrusted"]}))
        .with_policy_value("/capabilities/-", json!({"id": "send"}))
        .with_policy_value("/capabilities/-", json!({"id": "publish"}))
        .with_policy_value("/grants", grants)
        .with_policy_value("/flows", json!([flow_rule]))
}
