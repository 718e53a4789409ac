-- Two patterns over three generated tables of equal byte size.
-- Few rows match, so nearly every byte has to be read.

-- general_ascii
SELECT count(*) FROM short_ascii WHERE body ~ '[aeiou][a-z]+ [0-9]{3} [0-9]+ [a-m]';
-- general_unicode
SELECT count(*) FROM short_unicode WHERE body ~ '[aeiou][a-z]+ [0-9]{3} [0-9]+ [a-m]';
-- general_mixed
SELECT count(*) FROM mixed_lengths WHERE body ~ '[aeiou][a-z]+ [0-9]{3} [0-9]+ [a-m]';
-- words_ascii
SELECT count(*) FROM short_ascii WHERE body ~ '\b[a-f]\w+ \d{3} \d+\b';
-- words_unicode
SELECT count(*) FROM short_unicode WHERE body ~ '\b[a-f]\w+ \d{3} \d+\b';
-- words_mixed
SELECT count(*) FROM mixed_lengths WHERE body ~ '\b[a-f]\w+ \d{3} \d+\b';
