# Settings come from .env, beside this file. It needs SECRET_KEY and POSTGRES_PASSWORD.
name: restante

x-restante: &restante
  build:
    context: ..
    dockerfile: deploy/Dockerfile
  env_file:
    - path: .env
      required: false
  environment:
    SECRET_KEY: ${SECRET_KEY:?set it in deploy/.env, from openssl rand -hex 32}
    DATABASE_URL: postgresql://restante:${POSTGRES_PASSWORD:?set it in deploy/.env, from openssl rand -hex 32}@postgres/restante
    REDIS_URL: redis://redis:6379/0
  init: true
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: [no-new-privileges:true]

x-service: &service
  <<: *restante
  restart: unless-stopped
  # Above RESTANTE_RECOVERY_AFTER_SECONDS, the longest that a worker takes to finish its sends.
  stop_grace_period: 75s
  depends_on:
    migrate:
      condition: service_completed_successfully
    postgres:
      condition: service_healthy
    redis:
      condition: service_healthy

services:
  postgres:
    image: postgres:17
    command: >-
      postgres -c max_connections=200 -c shared_buffers=256MB -c max_wal_size=2GB
      -c random_page_cost=1.1 -c autovacuum_naptime=10s
      -c log_min_error_statement=panic -c log_error_verbosity=terse
    environment:
      POSTGRES_USER: restante
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set it in deploy/.env, from openssl rand -hex 32}
    volumes:
      - database:/var/lib/postgresql/data
    shm_size: 256mb
    restart: unless-stopped
    stop_grace_period: 60s
    healthcheck:
      # Over TCP, since the server that runs during first set-up answers on the socket.
      test: [CMD, pg_isready, --host=127.0.0.1, --username=restante]
      interval: 2s
      retries: 30

  redis:
    image: redis:8
    command: [redis-server, --save, ""]
    restart: unless-stopped
    healthcheck:
      test: [CMD, redis-cli, ping]
      interval: 2s
      retries: 30

  migrate:
    <<: *restante
    command: [db, upgrade]
    healthcheck:
      disable: true
    depends_on:
      postgres:
        condition: service_healthy

  web:
    <<: *service
    ports:
      - 127.0.0.1:8000:8000

  sweeper:
    <<: *service
    command: [sweeper]
    healthcheck:
      disable: true
    deploy:
      replicas: 2

  worker:
    <<: *service
    command: [worker]
    healthcheck:
      disable: true
    deploy:
      replicas: 2

volumes:
  database:
