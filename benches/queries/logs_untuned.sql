-- Queries over the logs that the engine is not tuned to. Replace any that it gets tuned to.

-- latency_spread_by_hour
SELECT date_trunc('hour', ts) AS hour, service, round(avg(latency_ms)) AS mean_ms, stddev(latency_ms) AS spread_ms, median(latency_ms) AS median_ms FROM requests WHERE method = 'GET' GROUP BY 1, 2 ORDER BY 1, 2;
-- campaign_sources
SELECT lower(regexp_match(url, 'utm_source=([^&]+)')[1]) AS source, split_part(url, 'utm_campaign=', 2) AS campaign, count(*) AS hits, count(DISTINCT user_id) AS users FROM requests WHERE strpos(url, 'utm_source=') > 0 GROUP BY 1, 2 ORDER BY hits DESC, source, campaign LIMIT 30;
-- quota_exceeded
WITH used AS (SELECT client_ip, ts, sum(bytes) OVER (PARTITION BY client_ip ORDER BY ts, request_id) AS so_far FROM requests) SELECT client_ip, min(ts) AS exceeded_at, count(*) AS hits_after FROM used WHERE so_far > 5000000 GROUP BY client_ip ORDER BY exceeded_at, client_ip LIMIT 100;
-- slower_than_their_service
WITH compared AS (SELECT service, status, latency_ms, avg(latency_ms) OVER (PARTITION BY service) AS usual FROM requests) SELECT service, status, count(*) AS outliers FROM compared WHERE latency_ms > 20 * usual GROUP BY 1, 2 ORDER BY 1, 2;
-- longest_silences
SELECT request_id, ts, lead(ts) OVER (ORDER BY ts, request_id) - ts AS silence FROM requests ORDER BY silence DESC NULLS LAST, request_id LIMIT 20;
-- traffic_rollup
SELECT service, method, status / 100 AS class, count(*) AS hits, sum(bytes) AS bytes_out FROM requests GROUP BY ROLLUP (service, method, status / 100) ORDER BY 1, 2, 3;
-- top_users_by_country
WITH totals AS (SELECT u.country, u.email, sum(r.bytes) AS bytes_out FROM requests r JOIN users u ON u.user_id = r.user_id WHERE u.plan <> 'staff' GROUP BY 1, 2) SELECT * FROM (SELECT *, rank() OVER (PARTITION BY country ORDER BY bytes_out DESC) AS place FROM totals) WHERE place <= 5 ORDER BY country, place, email;
-- slow_statements
SELECT regexp_replace(split_part(message, '"', 2), '\d+', '?', 'g') AS statement, count(*) AS calls, percentile_cont(0.95) WITHIN GROUP (ORDER BY CAST(regexp_match(message, 'took=(\d+)ms')[1] AS INT)) AS p95_ms FROM requests WHERE message LIKE '%slow query%' GROUP BY 1 ORDER BY statement;
-- stack_depths
SELECT regexp_match(message, 'Caused by: [\w.]+\.(\w+)')[1] AS cause, count(*) AS traces, max(regexp_count(message, '\n\tat ')) AS deepest FROM requests WHERE message LIKE '%unhandled exception%' GROUP BY 1 ORDER BY cause;
-- requests_after_blocking
SELECT b.reason, upper(left(r.service, 3)) || ':' || r.method AS target, count(*) AS hits, bool_or(r.status < 400) AS any_served FROM requests r JOIN blocklist b ON b.ip = r.client_ip AND r.ts > b.added_at + INTERVAL '1 hour' GROUP BY 1, 2 ORDER BY 1, 2;
