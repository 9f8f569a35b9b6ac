# One machine with everything, behind TLS. docs/deployment.md lists what goes in .env.
name: rollyard

x-rollyard: &rollyard
  restart: unless-stopped
  init: true
  environment:
    ROLLYARD_URL: https://${ROLLYARD_HOST:?the name that people will open}
    ROLLYARD_INTERNAL_URL: http://web:8000
    ROLLYARD_SECRET_KEY: ${ROLLYARD_SECRET_KEY:?at least 50 random characters}
    ROLLYARD_TRUSTED_PROXIES: ${ROLLYARD_SUBNET:-172.29.250}.2 # the proxy below
    ROLLYARD_STORAGE: ${ROLLYARD_STORAGE:-/var/lib/rollyard/storage}
    ROLLYARD_WEBHOOK_URL: ${ROLLYARD_WEBHOOK_URL:-}
    ROLLYARD_WEBHOOK_SECRET: ${ROLLYARD_WEBHOOK_SECRET:-}
    DATABASE_URL: postgres://rollyard:${POSTGRES_PASSWORD:?letters and digits}@postgres/rollyard
    CELERY_BROKER_URL: redis://:${REDIS_PASSWORD:?letters and digits}@redis/0
    AWS_ENDPOINT_URL:
    AWS_DEFAULT_REGION:
    AWS_ACCESS_KEY_ID:
    AWS_SECRET_ACCESS_KEY:
    HF_TOKEN: # for gated models and private datasets
  volumes:
    - home:/var/lib/rollyard
  depends_on:
    postgres:
      condition: service_healthy
    redis:
      condition: service_started

services:
  proxy:
    image: caddy:2
    restart: unless-stopped
    ports: ["80:80", "443:443"]
    environment:
      ROLLYARD_HOST: ${ROLLYARD_HOST}
    volumes:
      - ./Caddyfile:/etc/caddy/Caddyfile:ro
      - certificates:/data
    networks:
      default:
        ipv4_address: ${ROLLYARD_SUBNET:-172.29.250}.2

  web:
    <<: *rollyard
    build: { context: .., dockerfile: deploy/Dockerfile, target: web }

  worker:
    <<: *rollyard
    build: { context: .., dockerfile: deploy/Dockerfile, target: worker }
    command: ["worker", "--name", "first"]
    stop_grace_period: 30s
    shm_size: ${ROLLYARD_SHM_SIZE:-16gb} # Docker's 64 MB are too few for NCCL and for torch's data loaders
    gpus: all # remove this on a machine without NVIDIA GPUs

  postgres:
    image: postgres:17
    restart: unless-stopped
    environment:
      POSTGRES_USER: rollyard
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD}
    healthcheck:
      test: ["CMD", "pg_isready", "-h", "localhost", "-U", "rollyard"]
      interval: 5s
    volumes:
      - records:/var/lib/postgresql/data

  redis:
    image: redis:7
    restart: unless-stopped
    command: ["redis-server", "--save", "", "--requirepass", "${REDIS_PASSWORD}"]

networks:
  default:
    ipam:
      config:
        - subnet: ${ROLLYARD_SUBNET:-172.29.250}.0/24
          ip_range: ${ROLLYARD_SUBNET:-172.29.250}.128/25 # so that no other container gets the proxy's address

volumes:
  certificates:
  home:
  records:
