//! The Helm chart and the plain Kubernetes manifest.

use std::path::Path;
use std::process::Command;

use crate::harness::*;

const YAML_TO_JSON: &str =
    "import json, sys, yaml; print(json.dumps(list(yaml.safe_load_all(open(sys.argv[1])))))";

fn run_program(deployment: &Deployment, program: &Path, args: &[&str]) -> ProcessOutput {
    let directory = deployment.get_path(".");
    let mut command = Command::new(program);
    command.args(args).current_dir(&directory).env_clear().env("HOME", &directory);
    Process::spawn(&mut command).wait_for_exit()
}

/// Runs a `helm` subcommand that needs no cluster, with the required values and `values`.
fn run_helm(deployment: &Deployment, subcommand: &str, values: &Value) -> ProcessOutput {
    deployment.write_files();
    deployment.write_file("values.json", &values.to_string());
    let chart = find_installed_file("deployment/helm/mcpizer");
    let flags = [
        "--values=values.json",
        "--set=image.repository=registry.example.com/mcpizer,publicUrl=https://mcp.example.com",
        "--set-file=policy=policy.yaml,catalog=catalog.yaml",
    ];
    let args = [&Vec::from_iter(subcommand.split(' '))[..], &[chart.to_str().unwrap()], &flags];
    run_program(deployment, &find_installed_file(".peers/bin/helm"), &args.concat())
}

fn validate_manifest(deployment: &Deployment, file: &str) -> ProcessOutput {
    let validator = find_installed_file(".peers/venv/bin/kubernetes-validate");
    run_program(deployment, &validator, &["--strict", file])
}

/// Lints and renders the chart, validates the result, and returns its objects by their kinds.
fn render_chart(deployment: &Deployment, values: &Value) -> Value {
    let rendered = run_helm(deployment, "template", values);
    deployment.write_file("rendered.yaml", &rendered.stdout);
    let converted = run_program(deployment, &find_python(), &["-c", YAML_TO_JSON, "rendered.yaml"]);
    let linted = run_helm(deployment, "lint --strict", values);
    for output in [&rendered, &converted, &linted, &validate_manifest(deployment, "rendered.yaml")]
    {
        assert_eq!(output.code, Some(0), "{output:?}");
    }
    let objects: Vec<Value> = serde_json::from_str(&converted.stdout).unwrap();
    objects
        .into_iter()
        .map(|object| (object["kind"].as_str().unwrap().to_owned(), object))
        .collect()
}

#[test]
fn gateway_serves_with_the_rendered_files_variables_and_probes() {
    let upstream = Upstream::start_default();
    let deployment = Deployment::from_upstream(&upstream);
    let objects =
        render_chart(&deployment, &json!({"shadowPolicy": deployment.policy().to_string()}));
    let container = &objects["Deployment"]["spec"]["template"]["spec"]["containers"][0];
    assert_eq!(container["resources"]["limits"]["memory"], "1056Mi");
    assert_eq!(objects["NetworkPolicy"]["spec"]["ingress"], json!([{"ports": [{"port": 8080}]}]));

    let mut pod = Deployment::new().with_env("MASTER_KEY", &"5a".repeat(32));
    for (name, text) in objects["ConfigMap"]["data"].as_object().unwrap() {
        // The comment keeps the harness from replacing the file.
        pod.write_file(name, &format!("#\n{}", text.as_str().unwrap()));
    }
    let help = pod.run_command(&["serve", "--help"]).stdout;
    for variable in container["env"].as_array().unwrap() {
        let name = variable["name"].as_str().unwrap();
        assert!(help.contains(name), "`serve` has no variable {name}");
        if let Some(value) = variable["value"].as_str() {
            pod = pod.with_env(name, &value.replace("0.0.0.0:9464", "127.0.0.1:0"));
        }
    }
    let gateway = pod.serve();
    gateway.connect_client(ANA, Modern).call_tool(ECHO).expect_text();
    for probe in ["startupProbe", "livenessProbe", "readinessProbe"] {
        let request =
            gateway.build_request("GET", container[probe]["httpGet"]["path"].as_str().unwrap());
        assert_eq!(request.send().get_status(), 200, "{probe}");
    }
    gateway.process.send_signal(Signal::TERM);
    gateway.process.wait_for_stderr("the listener closes in 5s");
}

#[test]
fn optional_objects_are_valid_and_the_memory_limit_follows_the_flags() {
    let peers = json!([{"namespaceSelector": {"matchLabels": {"name": "edge"}}}]);
    let objects = render_chart(
        &Deployment::new(),
        &json!({
            "limits": {"bytesInFlightMiB": 64, "connections": 1024, "extraMemoryMiB": 100},
            "ingress": {"enabled": true, "className": "edge", "tlsSecret": "tls"},
            "networkPolicy": {"clients": peers, "metricsClients": peers, "egress": [{"to": peers}]},
            "env": {"MCPIZER_MAX_BODY": 10_000_000},
            "serviceAccountToken": {"audience": "vault"},
            "credentialsSecret": "google",
            "shutdown": {"delaySeconds": 15, "timeoutSeconds": 60},
        }),
    );
    let container = &objects["Deployment"]["spec"]["template"]["spec"]["containers"][0];
    assert_eq!(container["resources"]["limits"]["memory"], "436Mi");
    assert_eq!(
        objects["Deployment"]["spec"]["template"]["spec"]["terminationGracePeriodSeconds"],
        85
    );
    for (name, value) in [
        ("MCPIZER_SHUTDOWN_DELAY", "15s"),
        ("MCPIZER_SHUTDOWN_TIMEOUT", "60s"),
        ("MCPIZER_MAX_BYTES_IN_FLIGHT", "64MiB"),
        ("MCPIZER_MAX_BODY", "10000000"),
        ("VAULT_KUBERNETES_TOKEN_FILE", "/var/run/secrets/mcpizer/token"),
    ] {
        assert!(
            container["env"].as_array().unwrap().contains(&json!({"name": name, "value": value}))
        );
    }
    let volumes = &objects["Deployment"]["spec"]["template"]["spec"]["volumes"];
    assert_eq!(volumes[3]["projected"]["sources"][0]["serviceAccountToken"]["audience"], "vault");
    assert_eq!(volumes[4]["secret"]["secretName"], "google");
    assert_eq!(container["volumeMounts"][3]["mountPath"], "/var/run/secrets/mcpizer");
    assert_eq!(objects["Ingress"]["spec"]["rules"][0]["host"], "mcp.example.com");
    assert_eq!(objects["NetworkPolicy"]["spec"]["policyTypes"], json!(["Ingress", "Egress"]));
}

#[test]
fn inconsistent_values_are_rejected_by_name() {
    for (values, expected_message) in [
        (json!({"replica": 3}), "replica"),
        (json!({"env": {"MCPIZER_MAX_CONNECTIONS": 9}}), "set it under `limits`"),
        (json!({"env": {"MCPIZER_SHUTDOWN_DELAY": "9s"}}), "set it under `shutdown`"),
        (json!({"existingConfigMap": "mine"}), "would be ignored"),
        (json!({"podMonitor": {"enabled": true}}), "networkPolicy.metricsClients"),
    ] {
        let output = run_helm(&Deployment::new(), "template", &values);
        assert!(output.code == Some(1) && output.stderr.contains(expected_message), "{output:?}");
    }
}

#[test]
fn plain_manifest_is_valid_and_a_misspelt_field_is_not() {
    let deployment = Deployment::new();
    let manifest =
        std::fs::read_to_string(find_installed_file("deployment/kubernetes/mcpizer.yaml"));
    let manifest = manifest.unwrap();
    for (text, is_valid) in
        [(manifest.replace("livenessProbe", "lifenessProbe"), false), (manifest, true)]
    {
        deployment.write_file("manifest.yaml", &text);
        let output = validate_manifest(&deployment, "manifest.yaml");
        assert_eq!(output.code == Some(0), is_valid, "{output:?}");
    }
}
