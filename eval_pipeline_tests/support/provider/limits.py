"""Rate limits, and the headers in which each vendor reports them."""

import math
import time
from datetime import UTC, datetime, timedelta


class Bucket:
    """A per-minute limit that refills continuously and holds `burst_s` seconds of it."""

    def __init__(self, per_minute: float, burst_s: float) -> None:
        self.limit = int(per_minute)
        self.rate = per_minute / 60
        self.size = self.level = self.rate * burst_s
        self.at = time.monotonic()

    def wait_for(self, amount: float) -> float:
        now = time.monotonic()
        self.level = min(self.size, self.level + (now - self.at) * self.rate)
        self.at = now
        return max(0.0, (min(amount, self.size) - self.level) / self.rate)

    @property
    def remaining(self) -> int:
        return max(0, int(self.level))

    @property
    def full_in(self) -> float:
        return (self.size - self.level) / self.rate


class RateLimits:
    def __init__(self, requests_per_minute: float, tokens_per_minute: float, burst_s: float):
        self.requests = Bucket(requests_per_minute, burst_s)
        self.tokens = Bucket(tokens_per_minute, burst_s)

    def consume(self, tokens: int) -> float:
        """Admit one request and return 0, or return the seconds that it must wait."""
        wait = max(self.requests.wait_for(1), self.tokens.wait_for(tokens))
        if not wait:
            self.requests.level -= 1
            self.tokens.level -= tokens
        return wait

    def build_headers(self, anthropic: bool) -> dict[str, str]:
        headers = {}
        for name, bucket in (("requests", self.requests), ("tokens", self.tokens)):
            if anthropic:
                stem = f"anthropic-ratelimit-{name.replace('tokens', 'input-tokens')}"
                reset = datetime.now(UTC) + timedelta(seconds=math.ceil(bucket.full_in))
                headers[f"{stem}-limit"] = str(bucket.limit)
                headers[f"{stem}-remaining"] = str(bucket.remaining)
                headers[f"{stem}-reset"] = reset.strftime("%Y-%m-%dT%H:%M:%SZ")
            else:
                headers[f"x-ratelimit-limit-{name}"] = str(bucket.limit)
                headers[f"x-ratelimit-remaining-{name}"] = str(bucket.remaining)
                headers[f"x-ratelimit-reset-{name}"] = f"{bucket.full_in:.3f}s"
        return headers
