-- A dump of the default store as commit 2eae38d wrote it. Never regenerate or edit it.
PRAGMA application_id = 1296257114;
PRAGMA user_version = 1;
BEGIN TRANSACTION;
CREATE TABLE records (
    collection TEXT NOT NULL,
    id TEXT NOT NULL,
    version INTEGER NOT NULL,
    value TEXT NOT NULL,
    expires INTEGER,
    PRIMARY KEY (collection, id)
) STRICT, WITHOUT ROWID;
INSERT INTO "records" VALUES('mcp_footprints','7136ca00bf9a9cf480836541b3c328cf-bytes',-7751550979524661298,'{"bytes":443}',NULL);
INSERT INTO "records" VALUES('mcp_idempotency','7136ca00bf9a9cf480836541b3c328cf-2c70e12b7a0646f92279f427c7b38e7334d8e5389cff167a1dc30e73f826b683',-7751550979524661298,'{"call":"f9e13b2ca87228b6e9891cd983404b2abdd5e042f39b4a922d558439b1f55a5f","decision":"a9f66fb3ad0dae622ad32bb41b90d1b6","state":"answered"}',NULL);
INSERT INTO "records" VALUES('mcp_keys','proof',-8215316053895826535,'{"sealed":{"key":"d466440ddf00","data":"Z2M7H-5rSJUyauTvi0xUYWCjuLE6XhOChuWTZ6Br_Z90oULQSUnk6Q"}}',NULL);
INSERT INTO "records" VALUES('mcp_quotas','policy-afda639f5b4ae08d8e6d803866f2e220:0e7af601a28dd8733ea1687b58a820c4:93e688e20ba7350490ae1bd4f651dfb2',-3486238349328239622,'{"used":3}',1799360714124);
INSERT INTO "records" VALUES('mcp_quotas','policy-afda639f5b4ae08d8e6d803866f2e220:4901398dd82b4d888ed3fb3efc38ec62',-3486238349328239622,'{"used":6}',1799360713808);
INSERT INTO "records" VALUES('mcp_quotas','policy-afda639f5b4ae08d8e6d803866f2e220:95e230f472284484f5a2146628b4f435:7136ca00bf9a9cf480836541b3c328cf',-907088362406488439,'{"used":1}',1799360713808);
INSERT INTO "records" VALUES('mcp_quotas','policy-afda639f5b4ae08d8e6d803866f2e220:bb65b47698fdec511cadc64b88d0edbc:e796a05d4860fdabea29cf483c484efc',2174630208434383637,'{"used":2}',1799360713996);
INSERT INTO "records" VALUES('mcp_results','7136ca00bf9a9cf480836541b3c328cf-2c70e12b7a0646f92279f427c7b38e7334d8e5389cff167a1dc30e73f826b683',-7751550979524661298,'{"sealed":{"key":"d466440ddf00","data":"LqbKfzjvleCvEzQ-8I171qHCmEfQJKuyJ5nrFU5zMoqXCq0lL11CVgZAkcor7qrEwOwPu8iO0XwIXHTlmPeW7Hp1h_6t2x0s93RNUvWQxGVKkkZTJ17zncJhF4mT_GoeHhjFSSonuGG3Sto5"}}',NULL);
CREATE INDEX expiring ON records (collection, expires)
    WHERE expires IS NOT NULL;
COMMIT;
