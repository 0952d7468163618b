CREATE TABLE items (
    name  text PRIMARY KEY,
    cents integer NOT NULL CHECK (cents >= 0)
);
INSERT INTO items VALUES ('bench', 19900), ('vice', 4500);
