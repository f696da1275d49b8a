# The image of jobs/rayjob.yaml. From the top of the checkout: docker build -f jobs/Dockerfile -t IMAGE .
FROM python:3.11-slim-bookworm
# KubeRay's health checks call wget, and torch.compile calls a C compiler.
RUN apt-get update && apt-get install -y --no-install-recommends wget g++ && rm -rf /var/lib/apt/lists/*
WORKDIR /app
COPY requirements.txt requirements-dev.txt ./
RUN pip install --no-cache-dir -r requirements.txt -c requirements-dev.txt peft 'mistral-common[sentencepiece]'
COPY raysft raysft
COPY jobs jobs
ENV PYTHONPATH=/app
