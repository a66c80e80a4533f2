//! Dependencies between members point inward.

use cargo_metadata::DependencyKind;

use crate::Workspace;

/// Each layer and its direct dependencies. A crate may use any layer that is transitively
/// reachable.
const LAYER_DEPENDENCIES: &[(&str, &[&str])] = &[
    ("verification/*", &["verification/*", "crates/cli"]),
    ("crates/cli", &["crates/authoring", "crates/server"]),
    ("crates/authoring", &["crates/runtime"]),
    ("crates/server", &["crates/runtime"]),
    ("crates/runtime", &["crates/drafts", "crates/rate-limit-redis"]),
    ("crates/rate-limit-redis", &["crates/gateway"]),
    ("crates/drafts", &["crates/oauth-server"]),
    ("crates/oauth-server", &["crates/gateway"]),
    ("crates/gateway", &["crates/mcp-client", "crates/tool-search", "crates/webhooks"]),
    ("crates/tool-search", &["crates/protocol"]),
    ("crates/webhooks", &["crates/credentials"]),
    ("crates/mcp-client", &["crates/identity", "crates/openapi"]),
    ("crates/identity", &["crates/credentials"]),
    ("crates/credentials", &["crates/audit", "crates/sandbox"]),
    ("crates/audit", &["crates/store", "crates/policy-engine", "crates/protocol"]),
    ("crates/store", &["crates/http-client"]),
    ("crates/http-client", &["crates/core/*"]),
    ("crates/sandbox", &["crates/core/*", "crates/memory"]),
    ("crates/memory", &[]),
    ("crates/openapi", &["crates/core/*", "crates/protocol"]),
    ("crates/policy-engine", &["crates/core/*", "crates/inspection"]),
    ("crates/inspection", &["crates/protocol"]),
    ("crates/protocol", &[]),
    ("crates/core/*", &["crates/text"]),
    ("crates/text", &[]),
];

pub fn find_violations(workspace: &Workspace) -> Vec<String> {
    let mut violations = Vec::new();
    for member in workspace.list_members() {
        let from = &member.directory;
        let Some(outer) = find_layer(from) else {
            violations.push(format!("{from} is in no layer: add the crate to LAYER_DEPENDENCIES"));
            continue;
        };
        for dependency in &member.package.dependencies {
            let Some(path) = &dependency.path else { continue };
            if !path.starts_with(workspace.get_root()) {
                continue;
            }
            let to = workspace.make_relative(path);
            let allowed = find_layer(&to).is_some_and(|inner| {
                let uses_fixture = dependency.kind == DependencyKind::Development
                    && inner == "verification/*"
                    && !member.is_pure();
                uses_fixture || may_depend_on(outer, inner)
            });
            if !allowed {
                violations.push(format!("{from} may not depend on {to}"));
            }
        }
    }
    violations
}

fn find_layer(directory: &str) -> Option<&'static str> {
    LAYER_DEPENDENCIES.iter().map(|(layer, _)| *layer).find(|layer| match layer.strip_suffix('*') {
        Some(parent) => directory.starts_with(parent),
        None => directory == *layer,
    })
}

fn may_depend_on(outer: &str, inner: &str) -> bool {
    (LAYER_DEPENDENCIES.iter().filter(|(layer, _)| *layer == outer))
        .flat_map(|(_, dependencies)| dependencies.iter())
        .any(|&next| next == inner || (next != outer && may_depend_on(next, inner)))
}
