//! A reference model of the documented decision, evaluated directly on the policy's JSON.

use std::collections::BTreeSet;
use std::mem::discriminant;

use mcpizer_policy_engine::Claims;
use serde_json::{Value, json};

/// The account, the call count of each limit and whether approval is required, or a denial code.
pub(crate) type ModelDecision = Result<(String, Vec<u64>, bool), &'static str>;

pub(crate) fn as_list(value: &Value) -> &[Value] {
    match value {
        Value::Array(items) => items,
        Value::Null => &[],
        single_value => std::slice::from_ref(single_value),
    }
}

fn find_by_key<'a>(items: &'a Value, key: &str, name: &Value) -> &'a Value {
    as_list(items).iter().find(|item| item[key] == *name).unwrap()
}

/// Returns a caller as `{issuer, subject, attributes}`, or `None` if the issuer does not admit it.
pub(crate) fn build_principal(policy: &Value, issuer: &str, claims: &Claims) -> Option<Value> {
    let issuer = find_by_key(&policy["principals"]["issuers"], "id", &json!(issuer));
    let mut principal = json!({ "issuer": issuer["id"], "subject": issuer["subject"], "attributes": issuer["attributes"] });
    if issuer["kind"] == "oidc" {
        principal["subject"] = json!(claims.subject);
        for name in ["team", "role"] {
            let claimed = claims.attributes.iter().filter(|(claimed_name, _)| claimed_name == name);
            principal["attributes"][name] = claimed.map(|(_, value)| value.as_str()).collect();
        }
    }
    has_required_attributes(&issuer["require"], &principal).then_some(principal)
}

fn has_required_attributes(requirements: &Value, principal: &Value) -> bool {
    let mut requirements = requirements.as_object().into_iter().flatten();
    requirements.all(|(name, any)| {
        as_list(any).iter().any(|value| as_list(&principal["attributes"][name]).contains(value))
    })
}

pub(crate) fn matches_selector(policy: &Value, grantee: &Value, principal: &Value) -> bool {
    if let Value::Array(grantees) = grantee {
        return grantees.iter().any(|grantee| matches_selector(policy, grantee, principal));
    }
    if grantee["group"].is_string() {
        let members =
            &find_by_key(&policy["principals"]["groups"], "id", &grantee["group"])["members"];
        return as_list(members).iter().any(|member| matches_selector(policy, member, principal));
    }
    grantee["issuer"] == principal["issuer"]
        && (grantee["subjects"].is_null()
            || as_list(&grantee["subjects"]).contains(&principal["subject"]))
        && has_required_attributes(&grantee["attributes"], principal)
}

pub(crate) fn is_active(grant: &Value, date: &str) -> bool {
    grant["from"].as_str().is_none_or(|from| from <= date)
        && grant["until"].as_str().is_none_or(|until| date < until)
}

fn is_plain_name(name: &str) -> bool {
    name.split('.').all(|label| !label.is_empty() && label.chars().all(char::is_alphanumeric))
}

fn evaluate_operator(
    operator: &str,
    operand: &Value,
    value: &Value,
    principal: &Value,
) -> Option<bool> {
    let split_segments = |path: &str| {
        path.split('/').filter(|s| !s.is_empty()).map(str::to_owned).collect::<Vec<_>>()
    };
    let has_operand_type = as_list(operand).first().map(discriminant) == Some(discriminant(value));
    match operator {
        _ if !has_operand_type || value == "" => None,
        "in" => Some(as_list(operand).contains(value)),
        "notIn" => Some(!as_list(operand).contains(value)),
        "above" => Some(value.as_f64()? > operand.as_f64()?),
        "below" => Some(value.as_f64()? < operand.as_f64()?),
        "prefix" => Some(value.as_str()?.starts_with(operand.as_str()?)),
        "suffix" => Some(value.as_str()?.ends_with(operand.as_str()?)),
        "domain" => {
            let address = value.as_str()?.to_lowercase();
            let (local_part, domain) = address.split_once('@')?;
            (is_plain_name(local_part) && is_plain_name(domain))
                .then(|| as_list(operand).contains(&json!(domain)))
        }
        "host" => {
            let url = value.as_str().filter(|url| !url.contains(' '))?.to_lowercase();
            let remainder = url.strip_prefix("https://").or(url.strip_prefix("http://"))?;
            let host = remainder.split(['/', '?', '#', ':']).next().filter(|h| is_plain_name(h))?;
            Some(as_list(operand).iter().filter_map(Value::as_str).any(|pattern| {
                pattern.strip_prefix('*').map_or(pattern == host, |suffix| host.ends_with(suffix))
            }))
        }
        "min" => Some(value.as_f64()? >= operand.as_f64()?),
        "max" => Some(value.as_f64()? <= operand.as_f64()?),
        "attribute" => Some(as_list(&principal["attributes"][operand.as_str()?]).contains(value)),
        _ => {
            let path = split_segments(value.as_str().filter(|path| !path.contains(".."))?);
            Some(
                as_list(operand).iter().any(|directory| {
                    path.starts_with(&split_segments(directory.as_str().unwrap()))
                }),
            )
        }
    }
}

/// Returns the value of `parameter` that the upstream receives: the fixed one, or the caller's.
pub(crate) fn get_argument<'a>(tool: &'a Value, call: &'a Value, parameter: &str) -> &'a Value {
    let default_pointer = format!("/{parameter}");
    let pointer = tool["parameters"][parameter].as_str().unwrap_or(&default_pointer);
    match pointer.split('/').nth(1).and_then(|name| tool["fixed"].get(name)) {
        Some(_) => tool["fixed"].pointer(pointer).unwrap_or(&Value::Null),
        None => &call[parameter],
    }
}

/// Returns whether the grant's conditions hold, or `None` if that is indeterminate.
pub(crate) fn evaluate_conditions(
    grant: &Value,
    tool: &Value,
    call: &Value,
    principal: &Value,
) -> Option<bool> {
    let conditions = grant["when"].as_object().into_iter().flatten();
    let bound = conditions.filter(|(parameter, _)| tool["parameters"][parameter] != "none");
    let condition_results: BTreeSet<_> = bound
        .map(|(parameter, condition)| {
            let operators =
                || condition.as_object().unwrap().iter().filter(|(name, _)| *name != "optional");
            let is_optional = condition["optional"] == true;
            let evaluate_value = |value: &Value| {
                if is_optional && (value.is_null() || (value == "" && parameter != "size")) {
                    return Some(true);
                }
                operators()
                    .map(|(name, operand)| evaluate_operator(name, operand, value, principal))
                    // An operator that fails outweighs one that is indeterminate.
                    .min_by_key(|result| (*result != Some(false), *result))
                    .unwrap()
            };
            let results: BTreeSet<_> =
                as_list(get_argument(tool, call, parameter)).iter().map(evaluate_value).collect();
            match results.len() {
                0 => is_optional.then_some(true),
                1 => *results.first().unwrap(),
                _ => None,
            }
        })
        .collect();
    if condition_results.contains(&Some(false)) {
        Some(false)
    } else {
        (!condition_results.contains(&None)).then_some(true)
    }
}

pub(crate) fn find_tool<'a>(policy: &'a Value, exposed: &str) -> &'a Value {
    let (upstream, name) = exposed.split_once("__").unwrap();
    find_by_key(
        &find_by_key(&policy["upstreams"], "id", &json!(upstream))["tools"],
        "name",
        &json!(name),
    )
}

/// Returns the id of the account that `grant` uses for `tool`.
pub(crate) fn get_account<'a>(policy: &Value, grant: &'a Value, tool: &Value) -> &'a Value {
    let mut upstreams = as_list(&policy["upstreams"]).iter();
    let upstream = upstreams.find(|upstream| as_list(&upstream["tools"]).contains(tool)).unwrap();
    grant["using"].get(upstream["id"].as_str().unwrap()).unwrap_or(&grant["using"])
}

fn covers_capability(entry: &Value, capability: &Value) -> bool {
    let (entry, capability) = (entry.as_str().unwrap(), capability.as_str().unwrap());
    entry.split_once('*').map_or(entry == capability, |(prefix, suffix)| {
        capability.starts_with(prefix) && capability.ends_with(suffix)
    })
}

pub(crate) fn list_grants<'a>(policy: &'a Value, tool: &Value) -> Vec<&'a Value> {
    as_list(&policy["grants"])
        .iter()
        .filter(|grant| {
            as_list(&grant["capabilities"])
                .iter()
                .any(|entry| covers_capability(entry, &tool["capability"]))
        })
        .collect()
}

pub(crate) fn supersedes_grant(all: &[&Value], overriding: &Value, superseded: &Value) -> bool {
    let mut direct =
        all.iter().filter(|grant| as_list(&overriding["supersedes"]).contains(&grant["id"]));
    direct.any(|grant| grant["id"] == superseded["id"] || supersedes_grant(all, grant, superseded))
}

/// Returns whether `principal` may approve or publish as one of `grantees`.
pub(crate) fn is_selected(policy: &Value, grantees: &Value, principal: &Value) -> bool {
    !is_suspended(policy, principal)
        && as_list(grantees).iter().any(|grantee| matches_selector(policy, grantee, principal))
}

fn is_suspended(policy: &Value, principal: &Value) -> bool {
    let issuer = find_by_key(&policy["principals"]["issuers"], "id", &principal["issuer"]);
    as_list(&issuer["suspended"]).contains(&principal["subject"])
}

/// Returns the effective grants for a call.
pub(crate) fn list_effective_grants<'a>(
    policy: &'a Value,
    principal: &Value,
    tool: &Value,
    call: &Value,
    date: &str,
) -> Result<Vec<&'a Value>, &'static str> {
    if is_suspended(policy, principal) {
        return Err("principal_suspended");
    }
    let all = list_grants(policy, tool);
    let mut grants: Vec<_> =
        all.iter().filter(|grant| matches_selector(policy, &grant["to"], principal)).collect();
    grants.first().ok_or("no_grant_matches")?;
    grants.retain(|grant| is_active(grant, date));
    grants.first().ok_or("grant_not_active")?;

    let matching: Vec<_> = grants
        .iter()
        .filter(|grant| evaluate_conditions(grant, tool, call, principal) == Some(true))
        .copied()
        .collect();
    grants.retain(|superseded| {
        !matching.iter().any(|superseder| supersedes_grant(&all, superseder, superseded))
    });
    let is_restrictive = |grant: &Value| {
        ["limits", "approval", "supersedes"].iter().any(|key| !as_list(&grant[key]).is_empty())
            || grant["confirm"] == true
    };
    if matching.is_empty()
        || grants.iter().any(|grant| {
            is_restrictive(grant) && evaluate_conditions(grant, tool, call, principal).is_none()
        })
    {
        return Err("argument_not_allowed");
    }
    grants.retain(|grant| matching.contains(grant));
    Ok(grants.into_iter().copied().collect())
}

pub(crate) fn decide_call(
    policy: &Value,
    principal: &Value,
    tool: &Value,
    call: &Value,
    date: &str,
) -> ModelDecision {
    let grants = list_effective_grants(policy, principal, tool, call, date)?;
    let account_id = get_account(policy, grants[0], tool);
    if grants.iter().any(|grant| get_account(policy, grant, tool) != account_id) {
        return Err("ambiguous_grant");
    }
    let account = find_by_key(&policy["accounts"], "id", account_id);
    if account["disabled"] == true {
        return Err("account_disabled");
    }
    if !principal["scope"].is_null() && !as_list(&principal["scope"]).contains(&tool["capability"])
    {
        return Err("scope_insufficient");
    }
    let requires_approval = grants.iter().any(|grant| grant.get("approval").is_some());
    let limits = grants
        .iter()
        .flat_map(|grant| as_list(&grant["limits"]))
        .chain(as_list(&account["limits"]));
    let mut calls: Vec<_> = limits.map(|limit| limit["calls"].as_u64().unwrap()).collect();
    calls.sort_unstable();
    Ok((account["id"].as_str().unwrap().to_owned(), calls, requires_approval))
}

/// Returns the flow rules that name the capability of `tool`, select `principal`, and have only
/// labels in `labels`.
pub(crate) fn list_triggered_rules<'a>(
    policy: &'a Value,
    principal: &Value,
    tool: &Value,
    labels: &[String],
) -> Vec<&'a Value> {
    let rules = as_list(&policy["flows"]).iter().filter(|rule| {
        as_list(&rule["capabilities"])
            .iter()
            .any(|entry| covers_capability(entry, &tool["capability"]))
            && (rule["to"].is_null() || matches_selector(policy, &rule["to"], principal))
            && as_list(&rule["after"]).iter().all(|label| labels.iter().any(|other| label == other))
    });
    rules.collect()
}

/// Returns the grants and the flow rules whose `confirm` and `approval` a call must satisfy, or a
/// denial code.
pub(crate) fn list_requirements<'a>(
    policy: &'a Value,
    principal: &Value,
    (tool, call, date): (&Value, &Value, &str),
    labels: &[String],
) -> Result<Vec<&'a Value>, &'static str> {
    decide_call(policy, principal, tool, call, date)?;
    let mut rules = list_triggered_rules(policy, principal, tool, labels);
    rules.retain(|rule| {
        as_list(&rule["unless"]).iter().all(|exception| {
            evaluate_conditions(&json!({ "when": exception }), tool, call, principal) != Some(true)
        })
    });
    if rules.iter().any(|rule| rule["confirm"] != true && rule["approval"].is_null()) {
        return Err("flow_denied");
    }
    Ok([list_effective_grants(policy, principal, tool, call, date)?, rules].concat())
}
