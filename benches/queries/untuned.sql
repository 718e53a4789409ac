-- Queries over the TPC-H tables that the engine is not tuned to: nullable columns,
-- outer joins, large results and point lookups. Replace any that it gets tuned to.

-- point_order
SELECT o_orderkey, o_custkey, o_totalprice, o_comment FROM orders WHERE o_orderkey = 583;
-- point_join
SELECT o_orderdate, l_linenumber, l_extendedprice FROM orders JOIN lineitem ON l_orderkey = o_orderkey WHERE o_custkey = 19 ORDER BY o_orderdate, l_linenumber;
-- first_rows
SELECT l_orderkey, l_shipmode FROM lineitem WHERE l_quantity > 45 LIMIT 100;
-- null_groups
SELECT nullif(l_shipmode, 'MAIL') AS mode, nullif(l_linenumber, 2) AS line, count(nullif(l_tax, 0)) AS taxed, avg(nullif(l_discount, 0)) AS discount, max(l_receiptdate) FILTER (WHERE l_returnflag <> 'N') AS last_return FROM lineitem GROUP BY 1, 2 ORDER BY mode NULLS FIRST, line DESC;
-- null_keys
SELECT count(*), sum(p_retailprice) FROM lineitem JOIN part ON CASE WHEN l_discount > 0.02 THEN l_partkey END = nullif(p_partkey, 11) WHERE nullif(p_size, 7) IS DISTINCT FROM 9;
-- left_join_gaps
SELECT c_mktsegment, count(*) AS pairs, count(o_orderkey) AS matched, min(o_orderdate) AS earliest, sum(coalesce(o_totalprice, c_acctbal)) AS total FROM customer LEFT JOIN orders ON o_custkey = c_custkey AND o_orderpriority = '1-URGENT' GROUP BY c_mktsegment;
-- full_join
SELECT count(*), count(big.o_custkey), count(rich.c_custkey) FROM (SELECT o_custkey FROM orders WHERE o_totalprice > 300000) big FULL JOIN (SELECT c_custkey FROM customer WHERE c_acctbal > 7000) rich ON big.o_custkey = rich.c_custkey;
-- exists_or
SELECT count(*) FROM orders WHERE o_orderstatus = 'P' OR EXISTS (SELECT 1 FROM customer WHERE c_custkey = o_custkey AND c_phone LIKE '2_-%' AND c_acctbal < 0);
-- distinct_clerks
SELECT extract(year FROM o_orderdate) AS year, count(DISTINCT o_clerk) AS clerks, count(DISTINCT o_custkey) AS customers, avg(CAST(o_totalprice AS DOUBLE)) AS price FROM orders GROUP BY 1 ORDER BY 1;
-- top_margins
SELECT l_orderkey, l_linenumber, l_extendedprice * (1 - l_discount) - ps_supplycost * l_quantity AS margin FROM lineitem JOIN partsupp ON ps_partkey = l_partkey AND ps_suppkey = l_suppkey WHERE l_shipinstruct <> 'NONE' ORDER BY margin DESC LIMIT 50 OFFSET 10;
-- union_balances
SELECT nation, count(*) AS accounts, min(name) AS first_name, sum(balance) AS balance FROM (SELECT c_nationkey AS nation, c_name AS name, c_acctbal AS balance FROM customer UNION ALL SELECT s_nationkey, s_name, nullif(s_acctbal, 0) FROM supplier) GROUP BY nation;
-- many_groups_out
SELECT l_partkey, count(*) AS lines, sum(l_quantity) AS quantity, min(l_shipdate) AS first_shipped FROM lineitem GROUP BY l_partkey;
-- wide_rows_out
SELECT o_orderkey, o_orderdate, o_totalprice, o_comment, c_name, c_acctbal FROM orders LEFT JOIN customer ON c_custkey = o_custkey AND c_mktsegment <> 'MACHINERY' WHERE o_orderdate >= DATE '1995-06-01';
-- cheap_rows_out
SELECT l_orderkey, l_quantity, nullif(l_tax, 0) AS tax FROM lineitem WHERE l_linenumber < 4;
-- sorted_rows_out
SELECT c_name, c_phone, CASE WHEN c_acctbal > 0 THEN c_acctbal END AS credit FROM customer ORDER BY credit DESC NULLS LAST, c_phone;
