// The proleptic Gregorian calendar, from days since 1970-01-01.

struct Date {
    i32 year, month, day, day_of_year;
};

// A bias, in 400-year cycles, that keeps every supported day positive so that division floors.
constexpr i32 BIAS_CYCLES = 1000;
constexpr u32 DAYS_PER_CYCLE = 146097;

DEV Date convert_days_to_date(i32 days) {
    // The computation uses years that start in March, so that the leap day is last.
    u32 biased_days = (u32)days + 719468 + BIAS_CYCLES * DAYS_PER_CYCLE;
    u32 century = (4 * biased_days + 3) / DAYS_PER_CYCLE;
    u32 day_in_century = (4 * biased_days + 3) % DAYS_PER_CYCLE / 4;
    u32 year = (4 * day_in_century + 3) / 1461, day_in_year = (4 * day_in_century + 3) % 1461 / 4;
    u32 month = (5 * day_in_year + 2) / 153;
    bool is_next_year = month >= 10, is_leap_year = year % 4 == 0 && (year != 0 || century % 4 == 0);
    return Date{(i32)(100 * century + year + is_next_year) - 400 * BIAS_CYCLES,
                (i32)(is_next_year ? month - 9 : month + 3),
                (i32)(day_in_year - (153 * month + 2) / 5 + 1),
                (i32)(is_next_year ? day_in_year - 305 : day_in_year + 60 + is_leap_year)};
}

DEV i32 extract_year(i32 days) { return convert_days_to_date(days).year; }
DEV i32 extract_month(i32 days) { return convert_days_to_date(days).month; }
DEV i32 extract_day(i32 days) { return convert_days_to_date(days).day; }
DEV i32 extract_day_of_year(i32 days) { return convert_days_to_date(days).day_of_year; }

// Returns the first day of a month, in days since 1970. `months` counts from March of the biased
// year 0.
DEV i32 get_month_start(u32 months) {
    u32 year = months / 12, day_in_year = (153 * (months % 12) + 2) / 5;
    return (i32)(365 * year + year / 4 - year / 100 + year / 400 + day_in_year - 719468 - BIAS_CYCLES * DAYS_PER_CYCLE);
}

// Adds `months` to a date, clamping the day to the length of the resulting month.
DEV i32 add_months(i32 days, i32 months) {
    Date date = convert_days_to_date(days);
    u32 month = (u32)(date.year + 400 * BIAS_CYCLES) * 12 + date.month - 3 + months;
    return min(get_month_start(month) + date.day, get_month_start(month + 1)) - 1;
}
