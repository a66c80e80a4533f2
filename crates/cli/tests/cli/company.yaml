version: 1
capabilities:
  - id: repo.read
  - id: repo.write
    parameters: { owner: string }
  - id: deploy
upstreams:
  - id: git
    transport: { kind: mcp-http, url: "https://git.example.com/mcp" }
    tools:
      - { name: get_issue, capability: repo.read }
      - name: create_pull_request
        as: open_pr
        capability: repo.write
        parameters: { owner: /repo/owner }
    prompts: [{ name: triage, capability: repo.read }]
    resources: [{ uriPrefix: "repo://acme/", capability: repo.read }]
accounts:
  - id: reader
    secret: { ref: "env://READER" }
    limits: { calls: 5000, per: 1h }
  - id: writer
    secret: { ref: "env://WRITER" }
  - id: retired
    disabled: true
principals:
  issuers:
    - id: corp
      kind: oidc
      discovery: https://id.example.com/.well-known/openid-configuration
      audience: mcpizer
      attributes: { team: "claim:groups", domain: "claim:hd" }
      require: { domain: example.com }
      suspended: [mallory]
    - { id: ci, kind: static-key, subject: agent, secret: { ref: "env://CI_KEY" } }
  groups:
    - id: oncall
      members: [{ issuer: corp, subjects: [ana, bo] }, { issuer: ci }]
grants:
  - id: everyone
    to: { issuer: corp }
    capabilities: [repo.read]
    using: reader
  - id: engineers
    to: { issuer: corp, attributes: { team: [eng, sre] } }
    capabilities: [repo.write]
    using: writer
    when: { owner: { in: [acme] } }
    limits: { calls: 50, per: 1h }
  - id: oncall
    to: { group: oncall }
    capabilities: [repo.read, repo.write]
    using: writer
    from: 2090-01-01
    until: 2091-01-01
    supersedes: [everyone, engineers, interns]
  - id: interns
    to: { issuer: corp, attributes: { team: interns } }
    capabilities: [repo.write]
    using: retired
tests:
  - name: engineers write to acme
    as: { issuer: corp, subject: cy, attributes: { team: eng, domain: example.com } }
    tool: git__open_pr
    arguments: { repo: { owner: acme } }
    expect: { outcome: allow, account: writer }
  - name: the limit is 50
    as: { issuer: corp, subject: cy, attributes: { team: eng, domain: example.com } }
    capability: repo.write
    usage: 50
    expect: { outcome: deny, code: limit_exhausted }
  - name: outsiders get nothing
    as: { issuer: corp, subject: cy }
    capability: repo.read
    expect: { outcome: deny }
  - name: nobody deletes
    as: { issuer: ci }
    tool: git__delete_repo
    expect: { outcome: deny }
