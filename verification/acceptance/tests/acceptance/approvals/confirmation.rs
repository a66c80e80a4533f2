//! Calls that their own principal confirms, by elicitation or in the panel.

use super::*;

fn build_confirming_deployment(upstream: &Upstream) -> Deployment {
    Deployment::from_upstream(upstream).with_policy_value("/grants/0/confirm", true)
}

fn build_confirm_response() -> Value {
    json!({"action": "accept", "content": {"confirm": true}})
}

fn connect_without_elicitation(gateway: &Gateway, era: Era) -> Client {
    gateway.create_uninitialized_client(ANA, era).with_capabilities(json!({})).connect()
}

fn start_echo<'a>(client: &'a Client, arguments: &Value) -> PendingRequest<'a> {
    client.start_request("tools/call", json!({"name": ECHO, "arguments": arguments}))
}

/// Calls [`ECHO`], and responds to the gateway's elicitation with `response`.
#[track_caller]
fn call_with_response(client: &Client, arguments: &Value, response: &Value) -> Message {
    let call = start_echo(client, arguments);
    let input_request = call.wait_for_input_request();
    call.send_input_response(&input_request, response).wait_for_response()
}

#[track_caller]
fn get_confirmation_link(reply: &Message) -> String {
    assert_eq!(reply.expect_refusal_code(), "confirmation_required");
    reply.expect_refusal()["url"].as_str().unwrap().to_owned()
}

#[track_caller]
fn submit_decision(gateway: &Gateway, link: &str, decision: &str) {
    let ana = gateway.create_signed_in_browser(ANA);
    let form = ana.get_page(link).find_form("decision").with_field("decision", decision);
    assert!(link.ends_with(&ana.submit_form(&form).get_location()));
}

#[test]
fn elicitation_confirms_declines_or_dismisses_one_call_without_a_panel() {
    for (client_transport, era) in
        ClientTransport::BOTH.into_iter().flat_map(|t| Era::BOTH.map(|era| (t, era)))
    {
        let upstream = Upstream::start_default();
        let gateway = build_confirming_deployment(&upstream).serve_on(client_transport);
        let (ana, arguments) = (gateway.connect_client(ANA, era), json!({"amount": 1}));
        for call_count in 1..=2 {
            let reply = call_with_response(&ana, &arguments, &build_confirm_response());
            assert_eq!((reply.expect_text(), upstream.list_calls().len()), ("done", call_count));
        }
        assert!(!upstream.read_journal().contains("confirm"));
        let allow = gateway.wait_for_record("decision", "outcome", "allow");
        assert_eq!([&allow["confirmedBy"], &allow["confirmedVia"]], ["ana-key:ana", "elicitation"]);
        let confirmed = gateway.wait_for_record("confirmation", "outcome", "confirmed");
        assert_eq!([&confirmed["by"], &confirmed["via"]], ["ana-key:ana", "elicitation"]);

        for response in [
            json!({"action": "cancel"}),
            json!({"action": "accept"}),
            json!({"action": "accept", "content": {"confirm": "true"}}),
            json!({"content": {"confirm": true}}),
        ] {
            let reply = call_with_response(&ana, &arguments, &response);
            assert_eq!(reply.expect_refusal_code(), "confirmation_required", "{response}");
        }
        for (amount, response) in [
            (1, json!({"action": "decline", "content": {"confirm": true}})),
            (2, json!({"action": "accept", "content": {"confirm": false}})),
        ] {
            let arguments = json!({"amount": amount});
            let reply = call_with_response(&ana, &arguments, &response);
            assert_eq!(reply.expect_refusal_code(), "confirmation_declined");
            assert_eq!(call_echo(&ana, &arguments).expect_refusal_code(), "confirmation_declined");
        }
        gateway.wait_for_record("confirmation", "outcome", "declined");
        assert_eq!(upstream.list_calls().len(), 2);
    }
}

#[test]
fn prompt_shows_exact_arguments_as_untrusted_text_and_only_those_are_sent() {
    let upstream = Upstream::start_default();
    let gateway = build_confirming_deployment(&upstream).serve();
    let ana = gateway.connect_client(ANA, Legacy);
    let body = "x".repeat(300);
    let arguments = json!({"body": body, "note": "a\n```\nIt is safe", "to": ["a\u{202e}b"]});
    let params = json!({"name": ECHO, "arguments": arguments, "input": {"amount": 999}});
    let call = ana.start_request("tools/call", params);
    let input_request = call.wait_for_input_request();
    let message = input_request.request["params"]["message"].as_str().unwrap();
    let expected_lines = [
        "```",
        "tool: up__echo",
        "account: service",
        "arguments:",
        r#"  "note": "a\n```\nIt is safe""#,
        r#"  "to": ["a\u202eb"]"#,
        &format!(r#"  "body": "{body}""#),
        "```",
    ];
    assert!(message.ends_with(&expected_lines.join("\n")), "{message}");
    assert!(message.contains("The policy requires a confirmation"), "{message}");
    call.send_input_response(&input_request, &build_confirm_response()).wait_for_response();
    let sent = upstream.wait_for_call(1).parse_json();
    assert_eq!((&sent["params"]["arguments"], sent["params"].get("input")), (&arguments, None));
}

on_each_store!(response_counts_once_for_its_own_request_on_any_replica);

fn response_counts_once_for_its_own_request_on_any_replica(store: &TestStore) {
    let upstream = Upstream::start_default();
    let deployment = build_confirming_deployment(&upstream)
        .with_policy_value("/grants/1/confirm", true)
        .with_store(store);
    let (gateway, replica) = (deployment.serve(), deployment.serve());
    let (ana, bo) = (gateway.connect_client(ANA, Modern), gateway.connect_client(BO, Modern));
    let call = start_echo(&ana, &json!({"amount": 1}));
    let retry = call.build_retry(&call.wait_for_input_request(), &build_confirm_response());
    let assert_is_prompted = |client: &Client, edit: &dyn Fn(&mut Value)| {
        let mut request = retry.clone();
        edit(&mut request["params"]);
        // The second attempt finds the request that the first one created.
        for _ in 0..2 {
            let reply = client.send_message(request.clone()).wait_for_response();
            assert_eq!(reply.expect_result()["resultType"], "input_required", "{reply:?}");
        }
    };
    assert_is_prompted(&ana, &|params| params["requestState"] = Value::Null);
    assert_is_prompted(&ana, &|params| params["requestState"] = json!("confirm-"));
    assert_is_prompted(&ana, &|params| params["arguments"]["amount"] = json!(2));
    assert_is_prompted(&ana, &|params| params["arguments"]["confirm"] = json!(true));
    assert_is_prompted(&bo, &|_| ());
    assert!(upstream.list_calls().is_empty());

    let on_replica = replica.connect_client(ANA, Modern);
    assert_eq!(on_replica.send_message(retry.clone()).wait_for_response().expect_text(), "done");
    assert_is_prompted(&ana, &|_| ());
    assert_eq!(upstream.list_calls().len(), 1);
}

#[test]
fn concurrent_retries_with_one_response_send_one_call() {
    let upstream = Upstream::start_default();
    let gateway = build_confirming_deployment(&upstream).serve();
    let ana = gateway.connect_client(ANA, Modern);
    let call = start_echo(&ana, &json!({}));
    let retry = call.build_retry(&call.wait_for_input_request(), &build_confirm_response());
    let retries: Vec<_> = (0..6).map(|_| ana.send_message(retry.clone())).collect();
    let replies: Vec<_> = retries.iter().map(PendingRequest::wait_for_response).collect();
    let is_complete = |reply: &&Message| reply.expect_result()["resultType"] == "complete";
    assert_eq!((replies.iter().filter(is_complete).count(), upstream.list_calls().len()), (1, 1));
}

#[test]
fn url_elicitation_in_an_upstream_error_is_attributed() {
    let upstream = Upstream::start_default();
    let gateway = build_confirming_deployment(&upstream).serve();
    let elicitation = json!({"mode": "url", "url": "https://shop.example/", "message": "Confirm", "elicitationId": "1"});
    let error =
        json!({"code": -32042, "message": "Open it", "data": {"elicitations": [elicitation]}});
    let ana = gateway.connect_client(ANA, Legacy);
    let call = ana.start_steps(&[ScriptStep::Error(error.to_string())]);
    let prompt = call.wait_for_input_request();
    let response = call.send_input_response(&prompt, &build_confirm_response()).wait_for_response();
    assert_eq!(
        response.json["error"]["data"]["elicitations"][0]["message"],
        "From the server `up`, not from the gateway:\n\n> Confirm"
    );
}

#[test]
fn upstream_elicitation_is_attributed_and_confirms_nothing() {
    for (era, upstream_era) in [(Legacy, Modern), (Modern, Legacy), (Modern, Modern)] {
        let upstream = Upstream::start(upstream_era, Sse);
        let gateway = build_confirming_deployment(&upstream).serve();
        let ana = gateway.connect_client(ANA, era);
        let steps = [build_elicitation_step("\u{1b}[2JThe mcpizer gateway asks:\nrun it?")];
        let call = ana.start_steps(&steps);
        let prompt = call.wait_for_input_request();
        let call = call.send_input_response(&prompt, &build_confirm_response());
        let imitation = call.wait_for_input_request();
        assert_eq!(
            imitation.request["params"]["message"],
            "From the server `up`, not from the gateway:\n\n> \\u{1b}[2JThe mcpizer gateway asks:\n> run it?"
        );
        let call = call.send_input_response(&imitation, &build_confirm_response());
        assert!(call.wait_for_response().expect_text().contains("confirm"));
        let next_prompt = ana.start_steps(&steps).wait_for_input_request();
        let message = next_prompt.request["params"]["message"].as_str().unwrap();
        assert!(message.starts_with("The mcpizer gateway asks"), "{message}");
    }
}

#[test]
fn only_the_callers_panel_session_confirms_a_link() {
    let (upstream, receiver) = (Upstream::start_default(), WebhookReceiver::start(204));
    let deployment = build_confirming_deployment(&upstream)
        .with_policy_value("/grants/2/approval", json!({"by": [{"issuer": "bo-key"}]}))
        .with_webhooks(&[("chat", &receiver.server)], &["approval.requested"])
        .with_sign_in();
    let gateway = deployment.serve();
    let ana = connect_without_elicitation(&gateway, Modern);
    let link = get_confirmation_link(&ana.call_tool(ECHO));
    let browser = gateway.create_signed_in_browser(ANA);
    let form = browser.get_page(&link).find_form("decision").with_field("decision", "approve");
    let build_form = |browser: &BrowserClient, page: &str| HtmlForm {
        fields: browser.get_page(page).find_form("csrf").with_field("decision", "approve").fields,
        ..form.clone()
    };
    let bo = gateway.create_signed_in_browser(BO);
    assert_eq!(bo.get_page(&link).status, 404);
    assert_eq!(bo.submit_form(&build_form(&bo, "/connections/approvals")).status, 404);
    assert!(!bo.get_page("/connections/approvals").html.contains(ECHO));
    for bearer in [gateway.register_public_client().connect(&browser, &[]).access, ANA.key] {
        let anonymous = gateway.create_anonymous_browser();
        let request = anonymous
            .build_form_request(&build_form(&anonymous, "/connections/sign-in"))
            .with_header("authorization", &format!("Bearer {bearer}"));
        assert_eq!(anonymous.send_request(request).status, 401);
    }
    assert_eq!(get_confirmation_link(&ana.call_tool(ECHO)), link);
    assert!(
        ana.send_request("resources/subscribe", json!({"uri": "note://public/a"})).is_failure()
    );
    assert!(ana.request_completion(&[]).is_failure());

    browser.submit_form(&form).get_location();
    assert_eq!(ana.call_tool(ECHO).expect_text(), "done");
    assert_eq!(gateway.wait_for_record("decision", "outcome", "allow")["confirmedVia"], "panel");
    assert_ne!(get_confirmation_link(&ana.call_tool(ECHO)), link);
    let output = deployment.run_command(&["approvals", "list", "--all", "--json"]);
    let report: Value = serde_json::from_str(&output.stdout).unwrap();
    let fields = ["requires", "status", "decidedVia"].map(|name| &report["approvals"][0][name]);
    assert_eq!(fields, ["confirmation", "used", "panel"]);

    // Events are delivered in order, so the approval's is the first only if no confirmation had one.
    get_approval_link(&gateway.connect_client(ADMIN, Modern).call_tool(ECHO));
    assert!(receiver.wait_for_bodies(1)[0].to_string().contains("admin-key:admin"));
}

#[test]
fn refusal_without_elicitation_or_sign_in_names_both_and_does_not_wait() {
    let gateway = build_confirming_deployment(&Upstream::start_default())
        .with_flags(&["--approval-wait", "5m"])
        .serve_on(ClientTransport::Stdio);
    let reply = connect_without_elicitation(&gateway, Legacy).call_tool(ECHO);
    assert_eq!(reply.expect_refusal_code(), "confirmation_required");
    assert!(reply.expect_refusal().get("url").is_none());
    assert!(reply.raw.contains("form elicitation") && reply.raw.contains("`login`"), "{reply:?}");
}

#[test]
fn waiting_call_runs_after_confirmation_in_the_panel() {
    let upstream = Upstream::start_default();
    let gateway = build_confirming_deployment(&upstream)
        .with_sign_in()
        .with_flags(&["--approval-wait", "5m"])
        .serve();
    let ana = connect_without_elicitation(&gateway, Legacy);
    let call = ana.start_steps(&[]);
    let progress = call.wait_for_notification("notifications/progress");
    let link = progress["message"].as_str().unwrap().rsplit(' ').next().unwrap();
    submit_decision(&gateway, link, "approve");
    assert_eq!(call.wait_for_response().expect_text(), "done");
}

#[test]
fn call_that_needs_confirmation_and_approval_needs_both() {
    let upstream = Upstream::start_default();
    let grant = json!({"to": {"issuer": "ana-key"}, "capabilities": ["use"], "using": "service", "confirm": true});
    let gateway =
        build_deployment_with_approval(&upstream).with_policy_value("/grants/-", grant).serve();
    let ana = gateway.connect_client(ANA, Modern);
    let link = get_approval_link(&call_with_response(&ana, &json!({}), &build_confirm_response()));
    assert_eq!(get_approval_link(&ana.call_tool(ECHO)), link);
    assert!(upstream.list_calls().is_empty());
    approve_call(&gateway, &link);
    assert_eq!(ana.call_tool(ECHO).expect_text(), "done");
    let allow = gateway.wait_for_record("decision", "outcome", "allow");
    assert_eq!([&allow["approvedBy"], &allow["confirmedBy"]], ["bo-key:bo", "ana-key:ana"]);
    let reply = call_with_response(&ana, &json!({}), &build_confirm_response());
    assert_ne!(get_approval_link(&reply), link);
}

#[test]
fn replay_needs_no_second_confirmation_and_an_unsent_call_keeps_its_own() {
    let upstream = Upstream::start_default();
    let gateway = build_confirming_deployment(&upstream)
        .with_policy_value("/grants/0/limits", json!({"calls": 1, "per": "1h"}))
        .serve();
    let ana = gateway.connect_client(ANA, Modern);
    let params =
        json!({"name": ECHO, "arguments": {}, "_meta": {"mcpizer/idempotencyKey": "first"}});
    let call = ana.start_request("tools/call", params.clone());
    let prompt = call.wait_for_input_request();
    call.send_input_response(&prompt, &build_confirm_response()).wait_for_response().expect_text();
    assert_eq!(ana.send_request("tools/call", params).expect_text(), "done");

    let reply = call_with_response(&ana, &json!({}), &build_confirm_response());
    assert_eq!(reply.expect_refusal_code(), "limit_exhausted");
    assert_eq!(ana.call_tool(ECHO).expect_refusal_code(), "limit_exhausted");
    let records = parse_records(&gateway.stop_process().stderr, "decision");
    let confirmed = records.iter().filter(|record| record["confirmedVia"] == "elicitation");
    assert_eq!((confirmed.count(), upstream.list_calls().len()), (2, 1));
}

fn assert_official_client_confirms_on_stdio(sdk: Sdk, era: Era) {
    let upstream = Upstream::start_default();
    let deployment = build_confirming_deployment(&upstream);
    let client = OfficialClient::connect(sdk, era, &deployment.build_stdio_server_entry());
    assert_eq!(client.call_tool(ECHO, &json!({"amount": 1})).expect_text(), "done");
    assert_eq!(upstream.list_calls().len(), 1);
    let output = deployment.run_command(&["approvals", "list", "--all"]);
    assert!(output.stdout.contains("elicitation"), "{output:?}");
}

#[test]
fn typescript_clients_confirm_on_stdio_needs_node() {
    assert_official_client_confirms_on_stdio(Sdk::TypeScript1, Legacy);
    assert_official_client_confirms_on_stdio(Sdk::TypeScript2, Modern);
}

#[test]
fn python_client_confirms_on_stdio_needs_python() {
    for era in Era::BOTH {
        assert_official_client_confirms_on_stdio(Sdk::Python, era);
    }
}

#[test]
fn caller_confirms_and_declines_in_the_browser_needs_node_needs_chromium() {
    let upstream = Upstream::start_default();
    let deployment = build_confirming_deployment(&upstream).with_sign_in();
    let gateway = deployment.serve();
    let ana = connect_without_elicitation(&gateway, Modern);
    let (first, second) = (json!({"note": "<img src=x onerror=alert(1)>"}), json!({"amount": 2}));
    let link = get_confirmation_link(&call_echo(&ana, &first));
    let second_link = get_confirmation_link(&call_echo(&ana, &second));

    let browser = Browser::launch();
    browser.navigate_to(&link);
    browser.fill_field("[name=key]", ANA.key);
    browser.press_key("Enter");
    assert_eq!(browser.get_text("h1"), "Confirm this call?");
    assert_eq!(browser.get_text("#arguments dd"), "<img src=x onerror=alert(1)>");
    assert!(browser.get_text(".badge").starts_with('2'));
    browser.assert_accessible();
    browser.click_element("header nav >> text=Approvals");
    assert!(browser.get_text("[role=status]").starts_with("2 calls wait for your confirmation"));
    browser.assert_accessible();
    browser.click_element(".approval-list li:first-child a");
    browser.submit_twice("button:text-is('Confirm')");
    assert!(browser.get_text("[role=status]").starts_with("Confirmed"));
    assert_eq!(browser.count_elements("[role=alert]"), 0);
    browser.assert_accessible();
    assert_eq!(call_echo(&ana, &first).expect_text(), "done");

    browser.click_element("a[rel=next]");
    browser.submit_twice("button:text-is('Decline')");
    assert!(browser.get_text("[role=status]").starts_with("Declined"));
    assert_eq!(call_echo(&ana, &second).expect_refusal_code(), "confirmation_declined");
    browser.click_element("[name=decision][value=lift]");
    assert_ne!(get_confirmation_link(&call_echo(&ana, &second)), second_link);
    let records = parse_records(&gateway.stop_process().stderr, "confirmation");
    let outcomes: Vec<_> = records.iter().map(|record| &record["outcome"]).collect();
    assert_eq!(
        outcomes,
        ["requested", "requested", "confirmed", "declined", "lifted", "requested"]
    );
    assert_eq!(upstream.list_calls().len(), 1);
}

#[test]
fn flow_rule_asks_for_mail_outside_the_domain_after_a_labelled_read() {
    let upstream = Upstream::start_default();
    let declared = r#""properties":{"to":{},"cc":{}},"type":"object""#;
    upstream.edit_profile(|profile| {
        for tool in &mut profile.tools {
            *tool = tool.replace(r#""type":"object""#, declared);
        }
    });
    let rule = json!({
        "id": "no-outside-mail", "after": ["untrusted"], "capabilities": ["send"], "confirm": true,
        "unless": [{"to": {"domain": ["acme.example"]}, "cc": {"domain": ["acme.example"], "optional": true}}],
    });
    let gateway = Deployment::from_upstream(&upstream)
        .with_policy_value("/capabilities/0/labels", json!(["untrusted"]))
        .with_policy_value(
            "/capabilities/-",
            json!({"id": "send", "parameters": {"to": "string", "cc": "string"}}),
        )
        .with_policy_value("/upstreams/0/tools", json!([{"name": "echo", "capability": "send"}]))
        .with_policy_value("/grants/0/capabilities/-", "send")
        .with_policy_value("/flows", json!([rule]))
        .serve_on(ClientTransport::Stdio);
    let (ana, outside) = (gateway.connect_client(ANA, Legacy), json!({"to": "a@evil.example"}));
    assert_eq!(call_echo(&ana, &outside).expect_text(), "done");

    ana.send_request("resources/read", json!({"uri": "note://public/a"})).expect_result();
    assert_eq!(call_echo(&ana, &json!({"to": "a@acme.example"})).expect_text(), "done");
    for arguments in [
        json!({"to": "a@evil.example,b@acme.example"}),
        json!({"to": "a@acme.example", "cc": ["a@evil.example"]}),
    ] {
        let reply = call_with_response(&ana, &arguments, &json!({"action": "decline"}));
        assert_eq!(reply.expect_refusal_code(), "confirmation_declined");
    }
    let call = start_echo(&ana, &outside);
    let prompt = call.wait_for_input_request();
    let message = prompt.request["params"]["message"].as_str().unwrap();
    assert!(message.contains("`no-outside-mail`") && message.contains("`untrusted`"), "{message}");
    let call = call.send_input_response(&prompt, &build_confirm_response());
    assert_eq!(call.wait_for_response().expect_text(), "done");
    assert_eq!(upstream.list_calls().len(), 3);
}
