# One gateway with PostgreSQL, for a TLS proxy on the same machine. docs/deploying.md has the steps.
name: mcpizer

services:
  gateway:
    # The image that you built. No registry has one.
    image: mcpizer
    pull_policy: never
    restart: unless-stopped
    init: true
    ports: ["127.0.0.1:8080:8080"]
    environment:
      MCPIZER_PUBLIC_URL: ${PUBLIC_URL:?the public URL of the gateway}
      # The database is on a network that only these two containers share.
      MCPIZER_STORE: postgres://mcpizer@database/mcpizer?sslmode=disable
      PGPASSWORD: ${DATABASE_PASSWORD:?generate one with `openssl rand -hex 32`}
      MCPIZER_MASTER_KEY: env://MASTER_KEY
      MASTER_KEY: ${MASTER_KEY:?generate one with `openssl rand -hex 32`, and back it up}
    # The variables that the policy's env:// references name.
    env_file: secrets.env
    volumes:
      # Mount the directory, not its files, so that a file that an editor replaces is reloaded.
      - ./policy:/etc/mcpizer:ro
      - state:/home/nonroot
    tmpfs: [/tmp]
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    # Up to 5 s of shutdown delay, 20 s for in-flight calls, and 10 s to close upstreams and recorders.
    stop_grace_period: 35s
    networks: [default, database]
    depends_on:
      database: { condition: service_healthy }

  database:
    image: postgres:17
    restart: unless-stopped
    environment:
      POSTGRES_USER: mcpizer
      POSTGRES_PASSWORD: ${DATABASE_PASSWORD:?}
    volumes: ["database:/var/lib/postgresql/data"]
    networks: [database]
    healthcheck:
      test: [CMD, pg_isready, --host=127.0.0.1, --username=mcpizer]
      interval: 5s

networks:
  database: { internal: true }

volumes:
  database:
  state:
